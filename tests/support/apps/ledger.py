"""A balance that loses updates unless its callers take turns."""

import os
import time

import redis

from userlock import UserLock

URL = os.environ["USERLOCK_URL"]
locks = UserLock(URL, region="KR", wait=60, max_waiters=1000)


def credit(account):
    # A new client each time: one made before a late monkey-patch would block the hub.
    with redis.Redis.from_url(URL) as client:
        gold = int(client.get(account) or 0)
        time.sleep(0.002)
        client.set(account, gold + 1, ex=600)


def endless():
    while True:
        yield b"x" * 1024
        time.sleep(0.005)
