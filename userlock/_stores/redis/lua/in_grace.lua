-- Whether this primary is in its grace, in which it makes no grant and no reservation. The last
-- argument is empty, or has the grace's beginning and end in microseconds. It is 'unknown' if the
-- caller could not find that out, which counts as a grace in which nothing can be reclaimed.
local is_grace_unknown = ARGV[#ARGV] == 'unknown'
local grace_began, grace_ends = string.match(ARGV[#ARGV], '^(%d+) (%d+)$')
local in_grace = is_grace_unknown or grace_ends ~= nil and now_us < grace_ends + 0
