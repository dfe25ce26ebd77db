-- Finds this primary's grace, or starts it. A primary has only one, however often this runs.
local marker = KEYS[1]
local primary = ARGV[1]
local length_us = ARGV[2] * 1000  -- 0: the caller has no reason to think that the primary is new
local marker_ms = ARGV[3]
-- Returns {when the grace began, when it ends, the time} in microseconds, or {} if there is none.

--[[ clock.lua ]]

local owner, began, ends = string.match(redis.call('GET', marker) or '', '^(%S+) (%d+) (%d+)$')
if owner == primary then
  began, ends = tonumber(began), tonumber(ends)
  -- If the clock was set back, the grace would otherwise last until the clock has caught up.
  if began > now_us then began, ends = now_us, now_us + ends - began end
elseif length_us > 0 then
  began, ends = now_us, now_us + length_us
else
  return {}
end
redis.call('DEL', marker)  -- as the first write, this lets the script go on when out of memory
redis.call('SET', marker, string.format('%s %d %d', primary, began, ends), 'PX', marker_ms)
return {began, ends, now_us}
