"""A finalizer asks what a new transaction would, at each allocation of leaving `unchecked`."""

import gc
from contextvars import Context

from talk import say

from userlock import UserLock
from userlock.adapter import Transaction

locks = UserLock("memory://")


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        Transaction.would_be_unchecked()


def is_unchecked_afterwards(allocations):
    gc.disable()
    Garbage()
    with locks.hold(("KR", 1024)), locks.unchecked():
        gc.set_threshold(gc.get_count()[0] + allocations)
        gc.enable()
    return Transaction.would_be_unchecked()


say([Context().run(is_unchecked_afterwards, allocations) for allocations in range(20)])
