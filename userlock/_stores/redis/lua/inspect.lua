-- Changes nothing. Returns {holders, waiters, the ms left to a foreign holder (-1: unknown)},
-- with each holder as described() has it, and each waiter as {entry, age in ms}.
local key, queue, alive = KEYS[1], KEYS[2], KEYS[3]

--[[ clock.lua ]]
--[[ holders.lua ]]

local holders, waiting = read_holders(), {}
local places = redis.call('ZRANGE', queue, 0, -1, 'WITHSCORES')
for i = 1, #places, 2 do
  if (tonumber(redis.call('ZSCORE', alive, places[i])) or 0) >= now then
    waiting[#waiting + 1] = {places[i], now - math.floor(places[i + 1] / 1000)}
  end
end
if holders then return {described(holders), waiting} end
return {{}, waiting, tonumber(redis.pcall('PTTL', key)) or -1}
