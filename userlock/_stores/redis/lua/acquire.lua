-- Takes the lock, claims a reservation, or keeps a place in the queue.
local entry = ARGV[1]
local lease_ms = tonumber(ARGV[2])
local place_ms = tonumber(ARGV[3])     -- 0: don't stay in the queue
local max_waiters = tonumber(ARGV[4])
local ticket = tonumber(ARGV[5])       -- 0: it has not queued before
-- Returns the fence if granted. Otherwise {outcome, ticket, holder, ms until a holder expires},
-- where holder is 'foreign', 'elsewhere' or 'here' (all are in the caller's process). One that
-- leaves the queue also gets the holders, to name in its error.

if redis.call('EXISTS', key, queue, tombstone) == 0 then
  local holder = new_holder('held', now + lease_ms, entry)
  write_holders({holder})
  return holder.fence
end

-- This command was overtaken by its own cancellation.
if redis.call('EXISTS', tombstone) == 1 then return {'left', '0', 'elsewhere', 0} end

local holders = read_holders()
drop_silent_waiters()

-- Everybody queues, if only for the length of this script, so that one rule decides.
local newcomer = false
if not find_holder(holders, entry) then
  local place = tonumber(redis.call('ZSCORE', queue, entry))
  newcomer = not place and ticket == 0
  if newcomer then
    local last = tonumber(redis.call('ZRANGE', queue, -1, -1, 'WITHSCORES')[2])
    ticket = math.max(now_us, (last or 0) + 1)
  end
  ticket = place or ticket
  if not place then redis.call('ZADD', queue, digits(ticket), entry) end
  redis.call('ZADD', alive, digits(now + place_ms), entry)
  if place_ms > 0 then
    redis.call('PEXPIRE', queue, place_ms + 1)
    redis.call('PEXPIRE', alive, place_ms + 1)
  end
end

local changed = holders and reserve_for_waiters(holders, entry)

local mine = find_holder(holders, entry)
if mine then
  if mine.state == 'reserved' then
    mine.state, mine.since, mine.expires = 'held', digits(now), now
  end
  -- A late copy of this command must not shorten what a renewal has promised since.
  mine.expires = math.max(mine.expires, now + lease_ms)
  write_holders(holders)
  return mine.fence
end

local outcome = 'queued'
if place_ms == 0 then
  outcome = 'left'
elseif newcomer and redis.call('ZCARD', queue) > max_waiters then
  outcome = 'full'
end
if outcome ~= 'queued' then
  leave_queue(entry)
  changed = holders and reserve_for_waiters(holders) or changed
end
if not holders then return {outcome, digits(ticket), 'foreign', 0} end
if changed then write_holders(holders) end

local process, where, first_expiry = string.match(entry, '^[^-]+%-'), 'here', now + place_ms
for _, holder in ipairs(holders) do
  if string.sub(holder.entry, 1, #process) ~= process then where = 'elsewhere' end
  first_expiry = math.min(first_expiry, holder.expires)
end
return {outcome, digits(ticket), where, first_expiry - now + 1,
  outcome ~= 'queued' and described(holders) or nil}
