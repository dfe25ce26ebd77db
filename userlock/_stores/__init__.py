"""Where locks are kept."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._errors import LockUsageError
from .base import OnBreaker, Store
from .memory import memory_store
from .quorum.config import Quorum, quorum_in
from .quorum.store import QuorumStore
from .redis.grace import Greeter
from .redis.store import RedisStore
from .redis.transport.cluster import Cluster
from .redis.transport.discovery import Discovery
from .redis.transport.node import Node
from .redis.transport.router import Router
from .redis.transport.server import Server
from .redis.transport.targets import servers_of
from .tokens import tokens_for

__all__ = ["Backend", "Quorum", "backend_for", "is_memory"]

_MEMORY = "memory://"


class Backend(NamedTuple):
    """A store that is not open yet."""

    address: str  # equal for backends that reach the same locks
    description: str  # safe to show
    open: Callable[[OnBreaker], Store]
    greeter_for: Callable[[Server], Greeter | None] = lambda _: None  # None: it has no grace


def is_memory(url: str) -> bool:
    return url.strip().lower().startswith(_MEMORY)


def backend_for(
    target: object, timeout: float, replicas: int, grace: float, prefix: str
) -> Backend:
    if isinstance(target, str):
        target = target.strip()
        if is_memory(target):
            name = target[len(_MEMORY) :]
            return Backend(_MEMORY + name, _MEMORY + name, lambda _: memory_store(name))
        target = quorum_in(target) or target
    if isinstance(target, Quorum):
        if replicas:
            raise LockUsageError("a Quorum's servers are independent, so it takes no replicas=")
        nodes = target._servers(timeout)
        address = f"quorum {sorted((node.endpoint, node.db) for node in nodes)}"
        quarantine = grace if target._quarantine is None else target._quarantine
        return Backend(address, repr(target), partial(QuorumStore, address, nodes, quarantine))

    servers = servers_of(target, timeout, replicas)

    def greeter_for(server: Server) -> Greeter | None:
        is_sharded = isinstance(servers, Cluster)
        return Greeter(server, prefix, grace, is_sharded=is_sharded) if grace else None

    def open_store(on_breaker: OnBreaker) -> Store:
        client_name = tokens_for(servers.identity).client
        if isinstance(servers, Server):
            return RedisStore(Node(servers, greeter_for(servers), on_breaker), client_name, timeout)
        return RedisStore(Router(Discovery(servers), greeter_for, on_breaker), client_name, timeout)

    return Backend(servers.identity, servers.description, open_store, greeter_for)
