-- Removes one holder on an operator's word, and hands over. Returns 1 if it was there.
local token = ARGV[1]

local holders = read_holders() or {}
for index, holder in ipairs(holders) do
  if string.match(holder.entry, '^%S+') == token then
    drop_silent_waiters()
    table.remove(holders, index)
    reserve_for_waiters(holders)
    write_holders(holders)
    return 1
  end
end
return 0
