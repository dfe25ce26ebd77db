-- The holders in the stored format (docs/formats.md). The script that includes this has named
-- its keys and `now_us`. Its shortcuts for the usual cases know the format too.
local HEADER = 'userlock/1\n'

local now = math.floor(now_us / 1000)

-- tostring() would round a timestamp in microseconds. In Dragonfly's Lua, '%d' refuses a fraction.
local function digits(number)
  return string.format('%d', math.floor(number))
end

-- Redis 6.0 has no PXAT. Counted from no earlier than `now`, the key lasts at least until `ends`.
local function set_until(name, value, ends)
  redis.call('SET', name, value, 'PX', digits(math.max(ends - now, 1)))
end

-- The holders whose time is not up, or nil when the key is another service's.
local function read_holders()
  local value = redis.pcall('GET', key)
  if not value then return {} end
  if type(value) == 'table' then
    if string.find(value.err, 'WRONGTYPE', 1, true) then return nil end
    error(value)
  end
  if #value == #HEADER or string.sub(value, 1, #HEADER) ~= HEADER then return nil end

  local holders, position = {}, #HEADER + 1
  while position <= #value do
    local _, last, state, expires, since, fence, entry, scope =
      string.find(value, '^(%l+) (%d+) (%d+) (%d+) (%S+ ([xs]%S*) {[^\n]*})\n', position)
    if not last then return nil end
    expires, position = tonumber(expires), last + 1
    if expires >= now then
      holders[#holders + 1] = {state = state, expires = expires, since = since, fence = fence,
        entry = entry, scope = scope}
    end
  end
  return holders
end

local function last_expiry(holders)
  local last = 0
  for _, holder in ipairs(holders) do last = math.max(last, holder.expires) end
  return last
end

-- Returns the wake-ups for `client`, if one is given, and publishes those for any other.
local function write_holders(holders, client)
  local for_caller = {}
  if #holders == 0 then
    redis.call('DEL', key)
    return for_caller
  end
  local lines = {HEADER}
  for i, holder in ipairs(holders) do
    lines[i + 1] = string.format('%s %d %s %s %s\n',
      holder.state, holder.expires, holder.since, holder.fence, holder.entry)
  end
  set_until(key, table.concat(lines), last_expiry(holders))

  -- Wake-ups go out after the write, since a waiter may enter on its wake-up alone.
  for _, holder in ipairs(holders) do
    if holder.needs_wake_up then
      local token, its_client = string.match(holder.entry, '^(([^%s-]+)%S*)')
      local wake_up = string.format('%s %s %d', token, holder.fence, holder.expires)
      if its_client == client then
        for_caller[#for_caller + 1] = wake_up
      else
        -- pcall: an ACL without channels must not abort the script after its writes.
        redis.pcall('PUBLISH', 'userlock:wake:' .. its_client, wake_up)
      end
    end
  end
  return for_caller
end

-- Claims a reservation, or renews a lease.
local function extend(holder, lease_ms)
  if holder.state == 'reserved' then
    holder.state, holder.since, holder.expires = 'held', digits(now), now
  end
  -- A late copy of a command must not shorten what a renewal has promised since.
  holder.expires = math.max(holder.expires, now + lease_ms)
end

local function find_holder(holders, entry)
  for index, holder in ipairs(holders or {}) do
    if holder.entry == entry then return holder, index end
  end
end

-- Each as {entry, age in ms, ms left}.
local function described(holders)
  local all = {}
  for i, holder in ipairs(holders) do
    all[i] = {holder.entry, now - holder.since, holder.expires - now}
  end
  return all
end
