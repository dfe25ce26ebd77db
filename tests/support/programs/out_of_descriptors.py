"""Runs out of file descriptors before its first renewal, and reports what became of two holds."""

import io
import os
import resource
import time
from contextlib import suppress

from talk import arguments, say

from userlock import LockUnavailable, UserLock

url = arguments[0]
locks = UserLock(url, lease=3)
unconnected = UserLock(url.replace("127.0.0.1", "localhost"), on_unavailable="fail_open", wait=0)
"preloads the codec".encode("idna")

with locks.hold(("KR", 1024)) as lease:
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    hoard = []
    with suppress(OSError):
        while True:
            hoard.append(io.FileIO(os.devnull))
    hoard.pop().close()  # one or two to spare are still too few for a hub
    hoard.pop().close()
    try:
        with unconnected.hold(("US", 1)):
            say("ran")
    except LockUnavailable:
        say("unavailable")
    first_due = lease._acquisition.due
    while lease._acquisition.due == first_due:
        time.sleep(0.01)
    for file in hoard:
        file.close()
    first_end = lease._acquisition.valid_until
    while lease.locked and lease._acquisition.valid_until == first_end:
        time.sleep(0.01)
    say({"locked": lease.locked})
