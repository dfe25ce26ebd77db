"""Uses the lock while it is imported, which a server's master does before it forks."""

import os
import time
from contextlib import suppress

from ledger import URL, locks
from wsgi_app import app

from userlock import LockBusy, LockUnavailable, UserLock
from userlock._runtime import worker

# A thread of userlock's that is left in the master now wants the GIL nearly all the time.
usual, worker.LONGEST_SLEEP = worker.LONGEST_SLEEP, 0
unreachable = UserLock(os.environ["DOWN_URL"])
rival = UserLock(URL.replace("127.0.0.1", "localhost"))


def hold_through_renewals():
    with locks.hold(0, lease=1) as lease:
        time.sleep(1.2)
        assert lease.locked


def wait_in_vain():
    with locks.hold(0), suppress(LockBusy), rival.hold(("KR", 0), wait=0.1):
        raise AssertionError


def meet_an_outage():
    for _ in range(6):
        with suppress(LockUnavailable), unreachable.hold(("KR", 0)):
            raise AssertionError


def inspect_on_sentinel():
    UserLock(os.environ["SENTINEL_URL"]).inspect(("KR", 0))


threads = []
for use in (wait_in_vain, meet_an_outage, inspect_on_sentinel, hold_through_renewals):
    use()
    threads.append(len(os.listdir("/proc/self/task")))


def application(environ, start_response):
    worker.LONGEST_SLEEP = usual
    if environ["PATH_INFO"] == "/threads":
        start_response("200 OK", [])
        return [repr(threads).encode()]
    return app(environ, start_response)
