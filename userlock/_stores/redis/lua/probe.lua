-- Fails wherever a grant would, and changes nothing that matters.
redis.call('SET', tombstone, 1, 'PX', 1)
return 1
