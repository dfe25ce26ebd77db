"""For each message, starts a request that holds the user, and stays inside if told to."""

import threading

import redis
from talk import arguments, listen, say

from userlock import UserLock

url, settings = arguments
locks = UserLock(url, **settings)
client = redis.Redis.from_url(url)


def request(label, stay=False):
    with locks.hold(("KR", 1024), label=label):
        client.pipeline().rpush("entered", label).expire("entered", 60).execute()
        if stay:
            say("holding")
            threading.Event().wait(60)


say("ready")
while True:
    threading.Thread(target=request, kwargs=listen(), daemon=True).start()
