"""Queues so many greenlets, and blocks their hub between two lines that it is told."""

import sys

import gevent
from talk import arguments, say

from userlock import UserLock

url, count = arguments
locks = UserLock(url, wait=100)


def request():
    with locks.hold(("KR", 1024)) as lease:
        return lease.locked


requests = [gevent.spawn(request) for _ in range(count)]
gevent.get_hub().threadpool.apply(sys.stdin.readline)
gevent.sleep(0.01)  # so that each has read its answer, and sleeps
gevent.idle()
say("blocked")
sys.stdin.readline()
say(sum(each.get() for each in requests))
