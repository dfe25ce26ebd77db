-- It is included after queue.lua.
local function conflicts(holder, entry)
  local taken = {}
  take(taken, holder.scope)
  return take(taken, scope_of(entry))
end

-- Whether nobody can have held the lock since this primary's predecessor gave it to `entry` with
-- `fence`. `holders` are the others.
local function may_reclaim(holders, entry, fence)
  if not in_grace or is_grace_unknown or not holders then return false end
  -- The holder's release has overtaken this command, or the holder was evicted.
  if redis.call('EXISTS', tombstone) == 1 then return false end

  -- A process that waits for no grace may have come since. Its fence is greater than this one, or,
  -- if the clock is behind, at least no older than the grace.
  local function is_later(other) return other + 0 > fence + 0 or other + 0 >= grace_began + 0 end
  local last = redis.call('GET', last_fence)
  if last and last ~= fence and last ~= redis.call('GET', reclaimed_fence) and is_later(last) then
    return false
  end

  for _, holder in ipairs(holders) do
    if is_later(holder.fence) and conflicts(holder, entry) then return false end
  end
  return true
end
