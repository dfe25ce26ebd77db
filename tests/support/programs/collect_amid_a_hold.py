"""The garbage collector finalizes a guarded generator at each allocation of a hold in turn."""

import gc

from talk import say

from userlock import UserLock

locks = UserLock("memory://", region="KR")
counts = {"hidden": 0, "cleaned_up": 0}


@locks.guard(user=lambda number: number)
def stream(number):
    try:
        yield
    finally:
        counts["cleaned_up"] += 1


gc.freeze()
for allocations in range(1, 101):
    gc.disable()
    cycle = [stream(allocations)]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    with locks.hold("another user") as lease:
        counts["hidden"] += locks.current() is not lease
    gc.collect()
say(counts)
