-- Takes the lock, claims a reservation, or keeps a place in the queue.
local key, queue, alive, last_fence, tombstone = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local entry = ARGV[1]
local lease_ms = ARGV[2]
local place_ms = ARGV[3]     -- 0: don't stay in the queue
local max_waiters = ARGV[4]
local ticket = ARGV[5]       -- 0: it has not queued before
local grace_place_ms = ARGV[6]  -- stands in for place_ms during a grace
-- Returns the fence if granted. Otherwise {outcome, ticket, holder, ms until a holder or a place
-- that may be in its way expires, the time in microseconds}, where holder is 'grace', 'foreign',
-- 'elsewhere' or 'here' (all are of the caller's client). To say who was in the way, a caller that
-- joins or leaves the queue also gets the holders. If they are more than 16, it gets one of each
-- scope.

--[[ clock.lua ]]

-- Nearly always nobody holds or waits, and at most the last fence is there.
if ticket == '0' and ARGV[#ARGV] == '' then
  local found = redis.call('EXISTS', key, queue, tombstone, last_fence)
  local previous = found == 1 and tonumber(redis.call('GET', last_fence))
  if found == 0 or previous and previous < now_us then
    local fence = clock[1] .. string.sub('00000' .. clock[2], -6)
    local since = string.sub(fence, 1, -4)
    local expires = string.format('%d', since + lease_ms)
    redis.call('SET', last_fence, fence, 'PX', '15000')
    redis.call('SET', key,
      'userlock/1\nheld ' .. expires .. ' ' .. since .. ' ' .. fence .. ' ' .. entry .. '\n',
      'PX', lease_ms)
    return now_us
  end
end

--[[ in_grace.lua ]]
--[[ holders.lua ]]
--[[ queue.lua ]]

if is_grace_unknown then
  leave_queue('')  -- a write, so that a server that takes none gives its own reason
  return redis.error_reply('UNGREETED')
end

lease_ms, max_waiters, ticket = tonumber(lease_ms), tonumber(max_waiters), tonumber(ticket)
place_ms = tonumber(in_grace and grace_place_ms or place_ms)

-- This command was overtaken by its own cancellation.
if redis.call('EXISTS', tombstone) == 1 then return {'left', '0', 'elsewhere', 0, now_us} end

local holders = read_holders()

local before_now = '(' .. digits(now)
for _, silent in ipairs(redis.call('ZRANGEBYSCORE', alive, '-inf', before_now)) do
  redis.call('ZREM', queue, silent)
end
redis.call('ZREMRANGEBYSCORE', alive, '-inf', before_now)

-- Everybody queues, if only for the length of this script, so that one rule decides.
local newcomer = false
if not find_holder(holders, entry) then
  local place = tonumber(redis.call('ZSCORE', queue, entry))
  newcomer = not place and ticket == 0
  if newcomer then
    local last = tonumber(redis.call('ZRANGE', queue, '-1', '-1', 'WITHSCORES')[2])
    ticket = math.max(now_us, (last or 0) + 1)
  end
  ticket = place or ticket
  if not place then redis.call('ZADD', queue, digits(ticket), entry) end
  redis.call('ZADD', alive, digits(now + place_ms), entry)
  if place_ms > 0 then
    redis.call('PEXPIRE', queue, digits(place_ms))
    redis.call('PEXPIRE', alive, digits(place_ms))
  end
end

local changed = holders and reserve_for_waiters(holders, entry)

local mine = find_holder(holders, entry)
if mine and in_grace then
  -- The last primary, or a process that knows no grace, has reserved the lock. That keeps its turn.
  mine.expires, changed = math.max(mine.expires, now + place_ms), true
elseif mine then
  extend(mine, lease_ms)
  write_holders(holders)
  return tonumber(mine.fence)
end

-- With max_waiters 0, a request waits for a grace, but for no holder afterwards.
local is_capped = not mine and (newcomer or max_waiters == 0 and not in_grace)
if in_grace then max_waiters = math.max(max_waiters, 1) end

local outcome = 'queued'
if place_ms == 0 then
  outcome = 'left'
elseif is_capped and redis.call('ZCARD', queue) > max_waiters then
  outcome = 'full'
end
if outcome ~= 'queued' then
  leave_queue(entry)
  changed = holders and reserve_for_waiters(holders) or changed
end
if changed then write_holders(holders) end
if in_grace then
  local ms_left = math.ceil((grace_ends - now_us) / 1000)
  return {outcome, digits(ticket), 'grace', ms_left, now_us, described(holders or {})}
end
if not holders then return {outcome, digits(ticket), 'foreign', 0, now_us} end

local client, where, first_expiry = string.match(entry, '^[^-]+%-'), 'here', now + place_ms
for _, holder in ipairs(holders) do
  if string.sub(holder.entry, 1, #client) ~= client then where = 'elsewhere' end
  first_expiry = math.min(first_expiry, holder.expires)
end
-- A waiter that is in the way may be dead, and nobody announces the end of its place either.
if outcome == 'queued' and holders[1].scope ~= 'x' then
  first_expiry = math.min(first_expiry, redis.call('ZRANGE', alive, '0', '0', 'WITHSCORES')[2] + 0)
end
local reply = {outcome, digits(ticket), where, first_expiry - now + 1, now_us}
if outcome ~= 'queued' or ARGV[5] == '0' then
  reply[6] = described(#holders > 16 and one_of_each_scope(holders) or holders)
end
return reply
