-- Gives up a lock, a reservation or a place, and hands over. Returns 1 if the grant was there.
local key, queue, alive, last_fence, tombstone = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local entry = ARGV[1]
local fence = ARGV[2]
local tombstone_ms = ARGV[3]  -- 0: no acquire of this token can still arrive

-- Nearly always, it is the only holder and nobody waits.
if queue and tombstone_ms == '0' and redis.call('EXISTS', queue) == 0 then
  local value = redis.pcall('GET', key)
  if type(value) == 'string'
      and string.match(value, '^userlock/1\nheld %d+ %d+ (.*)') == fence .. ' ' .. entry .. '\n' then
    return redis.call('DEL', key)
  end
end

--[[ clock.lua ]]
--[[ common.lua ]]

local holders = read_holders()
local mine, index = find_holder(holders, entry)
local found = mine and mine.fence == fence and 1 or 0
if mine then table.remove(holders, index) end

-- Called with one key while a cluster moves the slot. The waiters look again by themselves.
if not queue then
  if mine then write_holders(holders) end
  return found
end

drop_silent_waiters()
if not mine then leave_queue(entry) end
if tombstone_ms ~= '0' then redis.call('SET', tombstone, '1', 'PX', tombstone_ms) end
if holders and (reserve_for_waiters(holders) or mine) then write_holders(holders) end
return found
