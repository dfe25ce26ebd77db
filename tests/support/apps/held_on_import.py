"""Takes a lock while it is imported, so that a server's master has background threads."""

import os
import sys
import time

from ledger import locks
from wsgi_app import app


def all_other_threads_sleep():
    parked = [frame for frame in sys._current_frames().values() if frame.f_code.co_name == "park"]
    return len(parked) == len(os.listdir("/proc/self/task")) - 1


with locks.hold(("KR", 0)):
    pass

# uWSGI forks without holding the GIL, so a worker hangs if one of those threads has it just then.
while not all_other_threads_sleep():
    time.sleep(0.001)

__all__ = ["app"]
