-- Gives up a lock, a reservation or a place, and hands over. Returns 1 if the grant was there.
local entry = ARGV[1]
local fence = ARGV[2]
local tombstone_ms = tonumber(ARGV[3])  -- 0: no acquire of this token can still arrive

local holders = read_holders()
local mine, index = find_holder(holders, entry)
local found = mine and mine.state == 'held' and mine.fence == fence and 1 or 0

-- Called with one key while a cluster moves the slot. The waiters look again by themselves.
if not queue then
  if mine then
    table.remove(holders, index)
    write_holders(holders)
  end
  return found
end

if mine and #holders == 1 and tombstone_ms == 0 and redis.call('EXISTS', queue) == 0 then
  redis.call('DEL', key)
  return found
end

leave_queue(entry)
if tombstone_ms > 0 then redis.call('SET', tombstone, 1, 'PX', tombstone_ms) end
if holders then
  if mine then table.remove(holders, index) end
  drop_silent_waiters()
  if reserve_for_waiters(holders) or mine then write_holders(holders) end
end
return found
