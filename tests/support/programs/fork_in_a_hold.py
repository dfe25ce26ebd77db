"""Forks inside a hold while another request waits, and reports what each side sees."""

import os
import threading
import time

from talk import arguments, say

from userlock import LockTimeout, LockUsageError, UserLock

USER = ("KR", 1024)
locks = UserLock(arguments[0], lease=1)
parent = os.getpid()
waiter_ran_in = []


def outcome(function):
    try:
        function()
    except (LockTimeout, LockUsageError) as error:
        return type(error).__name__
    return "ok"


def visit(user, **options):
    with locks.hold(user, **options):
        waiter_ran_in.append(os.getpid())


with locks.hold(USER) as lease:
    waiter = threading.Thread(target=outcome, args=(lambda: visit(USER),))
    waiter.start()
    while not locks.inspect(USER).waiters:
        time.sleep(0.002)
    child = os.fork()
    if child == 0:
        seen = {
            "locked": lease.locked,
            "current": locks.current(),
            "require": outcome(lambda: locks.require(USER)),
            "same user": outcome(lambda: visit(USER, wait=0.7)),
            "other user": outcome(lambda: visit(("KR", 1))),
        }
        lease.release()
    else:
        os.waitpid(child, 0)
        state = locks.inspect(USER)
        pids = [each.pid == parent for each in state.holders + state.waiters]
        seen = {"locked": lease.locked, "holder and waiter are ours": pids}

if child == 0:
    locks.close()
    say(seen)
    os._exit(0)
waiter.join()
say({**seen, "waiter ran here": waiter_ran_in == [parent]})
