-- Keeps the places of one client's waiters in one queue. It grants nothing, and adds no place.
local key, queue, alive = KEYS[1], KEYS[2], KEYS[3]
local place_ms = ARGV[1]  -- and then the entries
-- Returns {the time in microseconds, the ms until one that may be in their way expires, 1 if the
-- lock can pass to nobody before then without a release, 1 if a holder is of another client, and
-- the number (from 0) of each entry that is gone}.

--[[ clock.lua ]]

local now = math.floor(now_us / 1000)
local ends = string.format('%d', now + place_ms)
local reply = {now_us, 0, 0, 0}

-- As the first write, this lets the script go on when Redis is out of memory.
redis.call('PEXPIRE', queue, place_ms)
for i = 2, #ARGV do
  if redis.call('ZADD', alive, 'XX', 'CH', ends, ARGV[i]) == 0 then reply[#reply + 1] = i - 2 end
end
redis.call('PEXPIRE', alive, place_ms)

local value, own = redis.pcall('GET', key), string.match(ARGV[2], '^%x+%-')
local lines = type(value) == 'string' and value or ''
-- A holder of the whole user is the only one.
local expires, client = string.match(lines, '^userlock/1\n%l+ (%d+) %d+ %d+ (%x+%-)%x+ x ')
if expires then
  reply[2], reply[3] = math.max(expires - now + 1, 0), expires + 0 >= now and 1 or 0
  reply[4] = client == own and 0 or 1
elseif value and not string.find(lines, '^userlock/1\n.') then
  reply[4] = 1  -- It is another service's, and may be released at any moment.
else
  -- Those that have expired already are removed by the acquire that follows.
  local after = string.format('%d', now)
  local place = redis.call('ZRANGEBYSCORE', alive, after, '+inf', 'WITHSCORES', 'LIMIT', '0', '1')
  local first = tonumber(place[2] or ends)
  for its_end, each in string.gmatch(lines, '\n%l+ (%d+) %d+ %d+ (%x+%-)') do
    if its_end + 0 >= now then first = math.min(first, its_end + 0) end
    if each ~= own then reply[4] = 1 end
  end
  reply[2] = first - now + 1
end
return reply
