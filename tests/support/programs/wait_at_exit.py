"""Waits for a foreign lock twice, the second time after userlock has stopped its threads."""

import atexit
import time

import redis
from talk import arguments, say


def wait_for_a_foreign_holder():
    client.set(locks.key(("KR", 1)), "another service's", px=300)
    started = time.monotonic()
    with locks.hold(("KR", 1), wait=20):
        say({"slept until the deadline": time.monotonic() - started >= 19})


atexit.register(wait_for_a_foreign_holder)  # before the import, so it runs after userlock's own

from userlock import UserLock  # noqa: E402

client, locks = redis.from_url(arguments[0]), UserLock(arguments[0])
wait_for_a_foreign_holder()
