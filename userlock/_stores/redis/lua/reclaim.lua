-- Puts a holder back with its old fence, if this primary lacks it and is in its grace.
local key, queue, alive, last_fence, tombstone = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local reclaimed_fence = KEYS[6]
local entry = ARGV[1]
local fence = ARGV[2]
local left_ms = tonumber(ARGV[3])  -- of the lease that the holder counts on
-- Returns 0 if the lock is gone for good. Otherwise 2 during the grace, and 1 outside it.

--[[ clock.lua ]]
--[[ in_grace.lua ]]
--[[ holders.lua ]]
--[[ queue.lua ]]
--[[ may_reclaim.lua ]]

local holders = read_holders()
local mine, index = find_holder(holders, entry)
if not mine or mine.fence ~= fence then
  if mine then table.remove(holders, index) end  -- an earlier reservation, on a replica that lagged
  if not may_reclaim(holders, entry, fence) then return 0 end
  -- An earlier holder that conflicts had ended, or this one would not have been granted. It is
  -- still here because this server was a replica, and never heard of its release.
  for other = #holders, 1, -1 do
    if conflicts(holders[other], entry) then table.remove(holders, other) end
  end
  mine = {state = 'held', expires = now, since = digits(fence / 1000), fence = fence, entry = entry}
  holders[#holders + 1] = mine
  table.sort(holders, function(one, other) return one.fence + 0 < other.fence + 0 end)
end

-- A replica that lagged may still have the holder as a waiter. As the first write, this also lets
-- the script go on when Redis is out of memory.
leave_queue(entry)
extend(mine, left_ms)
write_holders(holders)

-- The next fence must be greater, also if this server's clock is behind. The second key tells the
-- user's other holders that this primary did not issue the last fence.
if fence + 0 > (tonumber(redis.call('GET', last_fence)) or 0) then
  local ends = math.max(fence / 1000, now) + FENCE_MEMORY_MS
  set_until(last_fence, fence, ends)
  set_until(reclaimed_fence, fence, ends)
end
return in_grace and 2 or 1
