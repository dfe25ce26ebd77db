"""What must hold on every kind of deployment."""

import re
import traceback

import pytest

from userlock import Decision, LockUsageError

from . import PAST_A_LEASE, SHORT_LEASE, throughout, until_queued
from .actors import Holder, Task, visit
from .manual import REDIS

(RIGHTS,) = re.findall(r"~GlobalUserLock:[^`]*", REDIS.read_text())


def assert_works(locks):
    """Acquire, renew, queue, hand over, inspect and release."""
    with Holder(locks, lease=SHORT_LEASE) as holder:
        waiter = Task(visit, locks)
        until_queued(locks)
        throughout(PAST_A_LEASE, lambda: holder.lease.locked)
    assert waiter.result().fence > holder.lease.fence


def assert_never_fails_open(locks, match):
    """In a burst, which shares round trips, and past where a breaker would open."""
    burst = [Task(visit, locks, ("US", n), on_unavailable=Decision.FAIL_OPEN) for n in range(12)]
    for request in [Task(visit, locks, on_unavailable=Decision.FAIL_OPEN), *burst]:
        with pytest.raises(LockUsageError, match=match) as caught:
            request.result()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def url_with_rights(server, rights):
    rules = ["on", ">hunter2", "resetchannels", *rights.split()]
    server.client.execute_command("ACL", "SETUSER", "shop", *rules)
    return server.url.replace("//", "//shop:hunter2@")


def assert_every_key_expires(client):
    assert [key for key in client.scan_iter() if client.pttl(key) == -1] == []
