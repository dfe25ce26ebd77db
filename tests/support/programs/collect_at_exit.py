"""Leaves a hold for the collection at exit, when greenlet no longer answers."""

import gc

import greenlet  # noqa: F401
from talk import arguments, say

from userlock import UserLock

locks = UserLock(*arguments)


def stream():
    with locks.hold(("KR", 1024)) as lease:
        yield lease.locked


gc.collect()
cycle = [stream()]
say(next(cycle[0]))
cycle.append(cycle)
del cycle
