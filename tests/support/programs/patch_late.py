"""Builds a lock, maybe uses it, and only then patches, as `gunicorn --preload` does."""

from talk import arguments, say

from userlock import UserLock

url, used_before, patch = arguments
locks = UserLock(url)
gold = 0
if used_before:
    with locks.hold(("KR", 1024)):
        pass

import gevent  # noqa: E402
from gevent import monkey  # noqa: E402

if patch:
    monkey.patch_all(ssl=False)


@locks.guard(user=lambda: ("KR", 1024))
def add_one():
    global gold
    before = gold
    gevent.sleep(0.002)
    gold = before + 1


gevent.joinall([gevent.spawn(add_one) for _ in range(30)], raise_error=True)
locks.close()
say(gold)
