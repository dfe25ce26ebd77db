"""A Redis Cluster: how it is given, and how a node is asked who owns which slot."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from redis import RedisCluster
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.exceptions import ClusterDownError

from ...._errors import LockUsageError
from .discovery import SlotMap
from .server import Address, Server
from .urls import Several, pool_from


class Cluster:
    needs_watching = False  # a node that has lost a slot says so

    def __init__(
        self, seeds: Sequence[Server], remap: Callable[[Address], Address] | None = None
    ) -> None:
        self.seeds = seeds
        self.template = seeds[0]
        self._remap = remap
        self.identity = f"cluster {sorted({seed.endpoint for seed in seeds})}"
        self.description = f"Redis Cluster at {', '.join(seed.endpoint for seed in seeds)}"

    @classmethod
    def from_url(cls, url: Several, timeout: float, replicas: int) -> Self:
        pools = map(pool_from, url.urls)
        return cls(
            [Server(p.connection_class, p.connection_kwargs, timeout, replicas) for p in pools]
        )

    @classmethod
    def from_client(cls, client: RedisCluster, timeout: float, replicas: int) -> Self:
        manager = client.nodes_manager
        nodes = list(manager.nodes_cache.values())
        pools = [node.redis_connection.connection_pool for node in nodes if node.redis_connection]
        if not pools:
            raise LockUsageError(
                "the RedisCluster client knows no node; give a redis+cluster:// URL"
            )
        given = {**pools[0].connection_kwargs, "redis_connect_func": client.user_on_connect_func}
        template = Server(pools[0].connection_class, given, timeout, replicas)
        # A name that the client was given outlives the addresses of today's nodes. Older versions
        # of redis-py remember it only with dynamic_startup_nodes=False.
        seeds = [*getattr(client, "startup_nodes", ()), *manager.startup_nodes.values(), *nodes]
        addresses = dict.fromkeys((seed.host, int(seed.port)) for seed in seeds)
        return cls([*map(template.at, addresses)], manager.address_remap)

    def ask(self, connection: Any, seed: Server) -> SlotMap:
        connection.send_command("CLUSTER", "SLOTS")
        owners: list[Address | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        members = []
        for first, last, *nodes in connection.read_response():
            shard = [self.locate((host or b"").decode(), port, seed) for host, port, *_ in nodes]
            owners[first : last + 1] = shard[:1] * (last + 1 - first)
            members += shard
        if not members:  # the node is new, or was removed
            raise ClusterDownError("this node knows of no slot")
        return SlotMap(owners, members, is_doubtful=None in owners)

    def locate(self, host: str, port: int, told_by: Server) -> Address:
        address = (host or told_by.address[0], port)  # no host means "the one you are talking to"
        return self._remap(address) if self._remap else address
