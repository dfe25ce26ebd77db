"""Reports a lost lock while every garbage collection has a thread-local object to free."""

import faulthandler
import gc
import time

from talk import arguments, say

from userlock import UserLock
from userlock._runtime import native


def leave_garbage(phase, _):
    if phase == "stop":
        cycle = [native.new_thread_local()]
        cycle.append(cycle)


faulthandler.dump_traceback_later(30, exit=True)  # it needs no GIL
for _ in range(5):  # a look at their stacks allocates an object for each
    native.start_thread(lambda: native.unpatched(time, "sleep")(30))
locks = UserLock(arguments[0], wait=0, max_hold=0.3)
gc.callbacks.append(leave_garbage)
gc.set_threshold(1)
with locks.hold(("KR", 1)) as lease:
    while not lease.lost:
        time.sleep(0.01)
gc.callbacks.clear()
say({"still collects": gc.isenabled()})
