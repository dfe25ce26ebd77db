-- The rule for who goes next. It is included after in_grace.lua and holders.lua.
local FENCE_MEMORY_MS = 15000
local TOMBSTONE_MS = 30000
local MAX_HOLDERS = 128

local function scope_of(entry)
  return string.match(entry, '^%S+ (%S+)')
end

local function new_reservation(expires, entry)
  -- The last fence may be of the same microsecond. If the clock was set back, the new fence is
  -- remembered until the clock has caught up.
  local fence = digits(math.max(now_us, (tonumber(redis.call('GET', last_fence)) or 0) + 1))
  set_until(last_fence, fence, fence / 1000 + FENCE_MEMORY_MS)
  return {state = 'reserved', expires = expires, since = digits(now), fence = fence, entry = entry,
    scope = scope_of(entry)}
end

-- Out of memory, Redis lets a script go on if its first write can only free memory. Whatever
-- must work then (queueing, handing over, releasing) starts with such a write.
local function leave_queue(entry)
  redis.call('ZREM', queue, entry)
  redis.call('ZREM', alive, entry)
end

-- `taken` maps a resource to the strongest mode ('x' or 's') that anyone ahead wants it in.
-- No resource is named WHOLE (the whole user) or ANY (any part): names are percent-escaped.
local WHOLE, ANY = '*', '?'

-- Adds a scope to `taken`, and says whether it conflicts with what was there.
local function take(taken, scope)
  local mode, names = string.sub(scope, 1, 1), string.sub(scope, 2)
  local function clashes(name) return taken[name] == 'x' or taken[name] == 's' and mode == 'x' end
  local function mark(name) if taken[name] ~= 'x' then taken[name] = mode end end

  local conflict = clashes(names == '' and ANY or WHOLE)
  for name in string.gmatch(names, '[^,]+') do
    conflict = conflict or clashes(name)
    mark(name)
  end
  if names == '' then mark(WHOLE) end
  mark(ANY)
  return conflict
end

-- The first holder of each scope. Many holders usually have the same.
local function one_of_each_scope(holders)
  local found, seen = {}, {}
  for _, holder in ipairs(holders) do
    if not seen[holder.scope] then found[#found + 1], seen[holder.scope] = holder, true end
  end
  return found
end

-- Reserves the lock for each waiter that conflicts with no holder and no earlier waiter, and
-- says whether there was one. A reservation ends when the place would have, so dead waiters
-- expire together and not one after another.
local function reserve_for_waiters(holders, asking)
  local taken, count, rank = {}, #holders, 0
  if in_grace or count >= MAX_HOLDERS then return false end
  for _, holder in ipairs(one_of_each_scope(holders)) do take(taken, holder.scope) end

  while taken[WHOLE] ~= 'x' and #holders < MAX_HOLDERS do
    local entry = redis.call('ZRANGE', queue, digits(rank), digits(rank))[1]
    if not entry then break end
    local expires = tonumber(redis.call('ZSCORE', alive, entry))
    if not expires or expires < now then
      leave_queue(entry)  -- if it lives after all, it rejoins with its ticket
    elseif take(taken, scope_of(entry)) then
      rank = rank + 1
    else
      leave_queue(entry)
      holders[#holders + 1] = new_reservation(expires, entry)
      holders[#holders].needs_wake_up = entry ~= asking
    end
  end
  return #holders > count
end

-- Keeps a late command of a request that is over from taking the lock.
local function leave_tombstone()
  set_until(tombstone, '1', math.max((grace_ends or 0) / 1000, now + TOMBSTONE_MS))
end
