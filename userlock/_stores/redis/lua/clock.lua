local clock = redis.pcall('TIME')
if clock.err then return redis.error_reply('NOTIME ' .. clock.err) end
local now_us = clock[1] * 1000000 + clock[2]
