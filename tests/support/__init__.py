"""Servers, a faulty network and stand-in requests for the tests."""

import time

from gevent import monkey

PATCHED = monkey.is_module_patched("socket")
USER = ("KR", 1024)
KEY = "GlobalUserLock:KR:1024"
OTHER = ("KR", 2048)
OTHER_KEY = "GlobalUserLock:KR:2048"
PATIENCE = 20


def until(condition, patience=PATIENCE):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return value


def throughout(seconds, condition):
    """Check that `condition()` stays true while a lease or a place could run out."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.01)


def until_queued(locks, count=1, user=USER):
    until(lambda: len(locks.inspect(user).waiters) == count)


def is_free(locks, user=USER):
    state = locks.inspect(user)
    return not state.holders and not state.waiters
