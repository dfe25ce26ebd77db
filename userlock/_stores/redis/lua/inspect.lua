-- Changes nothing. Returns {foreign, holders, waiters}, each of the last two {entry, age in ms}.

local holders, holding, waiting = read_holders(), {}, {}
for i, holder in ipairs(holders or {}) do
  holding[i] = {holder.entry, now - holder.since}
end

local places = redis.call('ZRANGE', queue, 0, -1, 'WITHSCORES')
for i = 1, #places, 2 do
  if (tonumber(redis.call('ZSCORE', alive, places[i])) or 0) >= now then
    waiting[#waiting + 1] = {places[i], now - math.floor(places[i + 1] / 1000)}
  end
end
return {holders and 0 or 1, holding, waiting}
