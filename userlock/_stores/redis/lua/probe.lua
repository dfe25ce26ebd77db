-- Fails wherever a grant would, and changes nothing that matters.
local tombstone = KEYS[5]

redis.call('SET', tombstone, '1', 'PX', '1')
return 1
