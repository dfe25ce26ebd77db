"""For the first release: waits without keep-alives, and holds the user until told to leave."""

from talk import arguments, listen, say

from userlock import UserLock
from userlock._stores import base

base.PLACE = base.POLL = 600
base.KEEP_ALIVE = 10**6
say("ready")
listen()
with UserLock(arguments[0], lease=600, wait=100).hold(("KR", 1024)):
    say("holding")
    listen()
