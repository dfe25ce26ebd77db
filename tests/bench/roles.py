"""What one process of a workload does."""

import gc
import itertools
import json
import random
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress

import gevent
from redis.exceptions import LockNotOwnedError

from userlock import LockBusy

from .contenders import CONTENDERS
from .lines import hear, say, time_on_demand


def visit(hold, user):
    with hold(user):
        pass


def repeat(hold, users, seconds):
    """Returns the seconds that a hold took."""
    started = time.perf_counter()
    for count, user in enumerate(users, start=1):
        with hold(user):
            pass
        if (elapsed := time.perf_counter() - started) > seconds:
            return elapsed / count
    return elapsed / count


def alone(hold):
    users = itertools.count()
    time_on_demand(lambda: visit(hold, next(users)))


def callers(hold, count, seconds):
    """Threads, or greenlets under the patch, each on its own user. Says how long each hold took."""

    def serve(user):
        while (asked := time.monotonic()) < start + seconds:
            with hold(user):
                pass
            if asked > start:
                times.append(time.monotonic() - asked)

    times, start = [], time.monotonic() + 0.5  # the connections are opened before that
    threads = [threading.Thread(target=serve, args=[user]) for user in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    say(times)


def flood(hold, users, each, held):
    """So many requests for each user, all at once. Says how many were served, and in what time."""

    def serve(user):
        # redis-py's waiters can starve a holder until its lease is over. That request counts as
        # served, in redis-py's favor. A lease that userlock loses fails the run.
        with suppress(LockBusy, LockNotOwnedError), hold(user):
            time.sleep(held)
            served.append(user)

    served, started = [], time.monotonic()
    jobs = [gevent.spawn(serve, user) for _ in range(each) for user in range(users)]
    gevent.joinall(jobs, raise_error=True)
    say([len(served), time.monotonic() - started])


def bystander(hold):
    """Holds one user again and again until told to stop, and says how long the slowest took."""
    stop, slowest = threading.Thread(target=hear), 0
    stop.start()
    say("ready")
    while stop.is_alive():
        slowest = max(slowest, repeat(hold, [-2], 0))
        time.sleep(0.005)
    say(slowest)


def shared_flood(hold, count, held):
    """Shared holds of one user. Says how many were served, and another user's slowest hold."""

    def serve():
        with hold(1, shared=True):
            time.sleep(held)

    jobs, slowest = [gevent.spawn(serve) for _ in range(count)], 0
    while not all(job.ready() for job in jobs):
        slowest = max(slowest, repeat(hold, [-1], 0))
        time.sleep(0.005)
    say([sum(job.successful() for job in jobs), slowest])


def first_tap(hold, delay):
    while hear():
        with hold(1):
            say("inside")
            time.sleep(random.uniform(0.02, 0.04) + 3 * delay)
            left = time.monotonic()
        hear()  # so that reporting does not compete with the hand-over
        say(left)


def second_tap(hold):
    while hear():
        with hold(1):
            entered = time.monotonic()
        say(entered)


def crowd(hold, greenlets, seconds):
    def serve(user, until):
        count = 0
        while time.monotonic() < until:
            with hold(user):
                count += 1
        return count

    for length in (0.3, seconds):  # the first round opens the connections
        started = time.monotonic()
        jobs = [gevent.spawn(serve, user, started + length) for user in range(greenlets)]
        total = sum(job.get() for job in jobs)
    say(total / (time.monotonic() - started))


def rivals(hold, greenlets, seconds, held):
    def serve():
        while (asked := time.monotonic()) < start + seconds:
            with hold(1):
                entered = time.monotonic()
                time.sleep(held)
                turns.append((asked, entered, time.monotonic()))

    say("ready")
    start, turns = hear(), []
    time.sleep(max(0, start - time.monotonic()))
    gevent.joinall([gevent.spawn(serve) for _ in range(greenlets)], raise_error=True)
    say(turns)


def keep(hold, users):
    with ExitStack() as stack:
        for user in range(users):
            stack.enter_context(hold(user))
        say("holding")
        hear()


def wait_for(hold, users):
    for user in range(users):
        gevent.spawn(visit, hold, user)
    gevent.sleep(1)
    say("waiting")
    gevent.sleep(30)


def hoard(hold, users, seconds):
    """Holds many leases through their renewals, and times other holds meanwhile."""
    with ExitStack() as stack:
        tracemalloc.start()
        leases = [stack.enter_context(hold(user)) for user in range(users)]
        size = tracemalloc.get_traced_memory()[0] / max(users, 1)
        tracemalloc.stop()
        say("holding")
        hear()
        cost = repeat(hold, itertools.count(10**6), seconds)
    say({"cost": cost, "size": size, "lost": sum(lease.lost for lease in leases)})


def churn(hold, users):
    """Python's live memory blocks, before and after so many different users."""
    blocks = []
    for ids in (range(-5000, 0), range(users)):
        repeat(hold, ids, seconds=600)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    say(blocks)


if __name__ == "__main__":
    role, contender, url, settings, *arguments = map(json.loads, sys.argv[1:])
    hold = CONTENDERS[contender](url, **settings)
    visit(hold, -1)  # it connects, and may wait for a new server's grace
    gc.collect()  # or the first full collection after the imports would land in a short workload
    globals()[role](hold, *arguments)
