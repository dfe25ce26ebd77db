-- Gives up a lock, a reservation or a place, and hands over. Returns 1 if the grant was there or
-- could have been reclaimed, or else 0. If waiters in the caller's client are next, it returns
-- {that, their wake-ups}.
local key, queue, alive, last_fence, tombstone = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local reclaimed_fence = KEYS[6]
local entry = ARGV[1]
local fence = ARGV[2]
local is_in_doubt = ARGV[3] == '1'  -- an acquire of this token may still arrive

local value = redis.pcall('GET', key)
local is_alone, NEWLINE = false, 10
if type(value) == 'string' then  -- It is compared in place, as Lua hashes each string that it makes.
  local its_fence, at = string.match(value, '^userlock/1\nheld %d+ %d+ (%d+) ()')
  is_alone = its_fence == fence and at + #entry == #value and string.byte(value, -1) == NEWLINE
    and string.find(value, entry, at, true) == at
end
-- Nearly always, it is the only holder and nobody waits.
local is_plain = queue and not is_in_doubt and ARGV[#ARGV] == ''
if is_alone and is_plain and redis.call('EXISTS', queue) == 0 then
  return redis.call('DEL', key)
end

--[[ clock.lua ]]
--[[ in_grace.lua ]]
--[[ holders.lua ]]
--[[ queue.lua ]]
--[[ may_reclaim.lua ]]

local holders, mine, found = {}, true, 1
if not is_alone then
  local index
  holders = read_holders()
  mine, index = find_holder(holders, entry)
  found = mine and mine.fence == fence and 1 or 0
  if mine then table.remove(holders, index) end
end

-- Called with one key while a cluster moves the slot. The waiters look again by themselves.
if not queue then
  if mine then write_holders(holders) end
  return found
end

if found == 0 and fence ~= '0' and may_reclaim(holders, entry, fence) then found = 1 end

leave_queue(entry)  -- as the first write, this lets the script go on when Redis is out of memory
-- A tombstone stops a late acquire, and a reclaim that was on its way when the hold ended.
if is_in_doubt or in_grace then leave_tombstone() end
-- This may be a second copy, and the first one's reply, with its wake-ups, lost.
local must_write = mine
for _, holder in ipairs(not mine and holders or {}) do
  holder.needs_wake_up = holder.state == 'reserved'
  must_write = must_write or holder.needs_wake_up
end
if holders and (reserve_for_waiters(holders) or must_write) then
  local wake_ups = write_holders(holders, string.match(entry, '^[^-]+'))
  if #wake_ups > 0 then return {found, wake_ups} end
end
return found
