-- Gives up a lock, a reservation or a place, and hands over. Returns 1 if the grant was there, or
-- else 0. If waiters in the caller's client are next, it returns {that, their wake-ups}.
local key, queue, alive, last_fence, tombstone = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local entry = ARGV[1]
local fence = ARGV[2]
local tombstone_ms = ARGV[3]  -- 0: no acquire of this token can still arrive

local value = redis.pcall('GET', key)
local is_alone, NEWLINE = false, 10
if type(value) == 'string' then  -- It is compared in place, as Lua hashes each string that it makes.
  local its_fence, at = string.match(value, '^userlock/1\nheld %d+ %d+ (%d+) ()')
  is_alone = its_fence == fence and at + #entry == #value and string.byte(value, -1) == NEWLINE
    and string.find(value, entry, at, true) == at
end
-- Nearly always, it is the only holder and nobody waits.
if is_alone and queue and tombstone_ms == '0' and redis.call('EXISTS', queue) == 0 then
  return redis.call('DEL', key)
end

--[[ clock.lua ]]
--[[ holders.lua ]]
--[[ queue.lua ]]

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

-- A holder is not in the queue. For it, this is the first write, which lets the script go on when
-- Redis is out of memory.
if not mine or #holders > 0 or tombstone_ms ~= '0' then leave_queue(entry) end
if tombstone_ms ~= '0' then redis.call('SET', tombstone, '1', 'PX', tombstone_ms) end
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
