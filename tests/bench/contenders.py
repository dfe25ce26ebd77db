"""Each lock as its own docs would have it used: a function from a user's id to a `with` block."""

import logging

import redis

from userlock import UserLock

LEASE = 15


def _client(url):
    # A peer's waiter keeps a connection, and may block on it for longer than the default timeout.
    return redis.Redis.from_url(url, max_connections=20_000, socket_timeout=None)


def userlock(url, **settings):
    return UserLock(url, region="KR", **{"wait": 60, **settings}).hold


def redis_py(url, **settings):
    client = _client(url)
    return lambda user: client.lock(f"GlobalUserLock:KR:{user}", timeout=LEASE, **settings)


def python_redis_lock(url):
    import redis_lock

    logging.getLogger("redis_lock").setLevel(logging.ERROR)
    client = _client(url)
    return lambda user: redis_lock.Lock(client, f"KR:{user}", expire=LEASE)


def pottery(url):
    from pottery import Redlock

    masters = {_client(url)}
    return lambda user: Redlock(key=f"KR:{user}", masters=masters, auto_release_time=LEASE)


CONTENDERS = {
    "userlock": userlock,
    "redis-py": redis_py,
    "redis-py, 1 ms poll": lambda url: redis_py(url, sleep=0.001),
    "python-redis-lock": python_redis_lock,
    "pottery": pottery,
}
