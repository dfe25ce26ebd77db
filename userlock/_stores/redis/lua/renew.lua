-- Extends a grant that is still there, or claims a reservation. Returns 1, or 0 if it is gone.
local key = KEYS[1]
local entry = ARGV[1]
local fence = ARGV[2]
local lease_ms = tonumber(ARGV[3])

--[[ clock.lua ]]
--[[ holders.lua ]]

local holders = read_holders()
local mine = find_holder(holders, entry)
-- Another fence: the grant was gone, and a late copy of its acquire took the lock anew.
if not mine or mine.fence ~= fence then return 0 end

extend(mine, lease_ms)
-- As the first write, this lets the script go on when Redis is out of memory.
redis.call('PEXPIREAT', key, digits(last_expiry(holders) + 1))
write_holders(holders)
return 1
