"""The garbage collector finalizes a stream at each allocation of a hold in turn."""

import gc
from contextvars import Context, ContextVar

from talk import arguments, say

from userlock import UserLock
from userlock.adapter import Rule, Turn

locks = UserLock("memory://", region="KR")
counts = {"hidden": 0, "cleaned_up": 0}
span = ContextVar("span")


def body(number):
    try:
        yield
    finally:
        span.set(number)
        counts["cleaned_up"] += 1


guarded = locks.guard(user=lambda number: number)(body)


def older_than_its_cycle(number):
    stream = guarded(number)
    gc.collect(0)
    return stream


def covered(number):
    with Turn() as turn:
        turn.take(locks, Rule("request"), lambda: number)
        return turn.cover(body(number))


def request(make_stream, allocations):
    gc.disable()
    cycle = [stream := make_stream(allocations)]
    next(stream)
    cycle.append(cycle)
    del cycle, stream
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    with locks.hold("another user") as lease:
        counts["hidden"] += locks.current() is not lease
    gc.collect()


gc.freeze()
for allocations in range(1, 101):
    Context().run(request, globals()[arguments[0]], allocations)
say(counts)
