-- Removes one holder on an operator's word, and hands over. Returns 1 if it was there.
local key, queue, alive, last_fence, tombstone = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local token = ARGV[1]

--[[ clock.lua ]]
--[[ in_grace.lua ]]
--[[ holders.lua ]]
--[[ queue.lua ]]

local holders = read_holders() or {}
for index, holder in ipairs(holders) do
  if string.match(holder.entry, '^%S+') == token then
    leave_queue(holder.entry)  -- as the first write, this lets it go on when out of memory
    table.remove(holders, index)
    if in_grace then leave_tombstone() end  -- or the holder would reclaim its lock
    reserve_for_waiters(holders)
    write_holders(holders)
    return 1
  end
end
return 0
