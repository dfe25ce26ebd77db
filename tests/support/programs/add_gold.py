"""Read-modify-write of one user's gold from many threads, with the lock or without."""

import time
from concurrent.futures import ThreadPoolExecutor

import redis
from talk import arguments, listen, say

from userlock import UserLock

url, locked, threads, rounds = arguments
client = redis.Redis.from_url(url)
locks = UserLock(url, wait=60)


def add_one(_):
    with locks.hold(("KR", 1024) if locked else None) as lease:
        gold = int(client.get("gold") or 0)
        time.sleep(0.001)
        client.set("gold", gold + 1, ex=60)
        return gold, lease.fence


say("ready")
listen()
with ThreadPoolExecutor(threads) as pool:
    say(list(pool.map(add_one, range(threads * rounds))))
