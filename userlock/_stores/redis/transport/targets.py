"""What a URL or a redis-py client stands for."""

import redis
from redis.sentinel import SentinelConnectionPool

from ...._errors import LockUsageError
from .cluster import Cluster
from .sentinel import SentinelService
from .server import Server
from .urls import pool_from, several_in


def servers_of(target: object, timeout: float, replicas: int) -> Server | SentinelService | Cluster:
    if isinstance(target, redis.RedisCluster):
        return Cluster.from_client(target, timeout, replicas)
    if isinstance(target, redis.Redis):
        pool = target.connection_pool
        if isinstance(pool, SentinelConnectionPool):
            return SentinelService.from_pool(pool, timeout, replicas)
    elif not isinstance(target, str):
        kind = type(target)
        if any(each.__module__.startswith("valkey.") for each in kind.__mro__):
            raise LockUsageError(
                "UserLock connects through redis-py, and can't use a valkey-py client; "
                "give it the server's URL, such as valkey://host:6379/0"
            )
        raise LockUsageError(
            "UserLock needs a URL, 'memory://', a Quorum, or a blocking client (Redis, "
            f"RedisCluster or Sentinel.master_for), not {kind.__module__}.{kind.__qualname__}"
        )
    elif (url := several_in(target)) and url.kind == "sentinel":
        return SentinelService.from_url(url, timeout, replicas)
    elif url:
        return Cluster.from_url(url, timeout, replicas)
    else:
        pool = pool_from(target)
    return Server(pool.connection_class, pool.connection_kwargs, timeout, replicas)
