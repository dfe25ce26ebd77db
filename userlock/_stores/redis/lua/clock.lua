local clock = redis.call('TIME')
local now_us = clock[1] * 1000000 + clock[2]
