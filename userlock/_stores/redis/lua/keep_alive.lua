-- Keeps the places of one client's waiters in one queue. It grants nothing, and adds no place.
local key, queue, alive = KEYS[1], KEYS[2], KEYS[3]
local place_ms = ARGV[1]  -- and then the entries
-- Returns {the time in microseconds, the ms for which the lock can pass to nobody without a
-- release, 1 if a holder is of another client, and the number (from 0) of each entry that is gone}.

--[[ clock.lua ]]

local now = math.floor(now_us / 1000)
local ends = string.format('%d', now + place_ms)
local reply = {now_us, 0, 0}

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
  reply[2], reply[3] = math.max(expires - now + 1, 0), client == own and 0 or 1
elseif value then
  reply[3] = string.find(lines, '^userlock/1\n.') and 0 or 1  -- else it is another service's
  for each in string.gmatch(lines, '\n%l+ %d+ %d+ %d+ (%x+%-)') do
    if each ~= own then reply[3] = 1 end
  end
end
return reply
