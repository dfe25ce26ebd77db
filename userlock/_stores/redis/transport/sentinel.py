"""A Sentinel service: how it is given, and how a sentinel is asked for its primary."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

import redis
from redis.sentinel import MasterNotFoundError, SentinelConnectionPool

from ...._errors import LockUsageError
from .discovery import SlotMap
from .server import Server
from .urls import Several, pool_from


class SentinelService:
    # A primary that was replaced takes writes until a sentinel demotes it, some 10 s later.
    needs_watching = True

    def __init__(
        self,
        name: str,
        sentinels: Sequence[Server],
        template: Server,
        min_other_sentinels: int = 0,
        forced_host: str | None = None,
    ) -> None:
        if not sentinels:
            raise LockUsageError("the Sentinel client lists no sentinel")
        self.seeds = sentinels
        self.template = template
        self._name = name
        self._min_other_sentinels = min_other_sentinels
        self._forced_host = forced_host
        # With the sentinels, since unrelated services are often given the same name.
        self.identity = f"sentinel {name!r} {sorted({s.endpoint for s in sentinels})} {template.db}"
        endpoints = ", ".join(each.endpoint for each in sentinels)
        self.description = f"Sentinel service {name!r} at {endpoints} (db {template.db})"

    @classmethod
    def from_url(cls, url: Several, timeout: float, replicas: int) -> Self:
        sentinels = []
        for pool in map(pool_from, url.urls):
            given = pool.connection_kwargs
            login = {name: given.pop(f"sentinel_{name}", None) for name in ("username", "password")}
            sentinels.append(Server(pool.connection_class, {**given, **login, "db": 0}, timeout))
        return cls(url.service, sentinels, Server(pool.connection_class, given, timeout, replicas))

    @classmethod
    def from_pool(cls, pool: SentinelConnectionPool, timeout: float, replicas: int) -> Self:
        if not pool.is_master:
            raise LockUsageError("a lock needs the primary: use master_for(), not slave_for()")
        manager = pool.sentinel_manager
        pools = [client.connection_pool for client in manager.sentinels]
        return cls(
            pool.service_name,
            [Server(each.connection_class, each.connection_kwargs, timeout) for each in pools],
            Server(pool.connection_class, pool.connection_kwargs, timeout, replicas),
            manager.min_other_sentinels,
            _forced_host(manager),
        )

    def ask(self, connection: Any, seed: Server) -> SlotMap:
        connection.send_command("SENTINEL", "MASTER", self._name)
        fields = connection.read_response()
        state = dict(zip(fields[::2], fields[1::2], strict=True))
        # Redis Enterprise's discovery service answers as a sentinel, but with fewer fields.
        if int(state.get(b"num-other-sentinels", 0)) < self._min_other_sentinels:
            raise MasterNotFoundError(f"the sentinel at {seed.endpoint} knows too few others")
        # Unlike the answer above, this names the new primary as soon as it is promoted.
        connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        host, port = connection.read_response()
        return SlotMap(
            owners=[(self._forced_host or host.decode(), int(port))],
            epoch=int(state.get(b"config-epoch", 0)),
            is_doubtful=b"_down" in state.get(b"flags", b""),
        )

    def locate(self, host: str, port: int, told_by: Server) -> tuple[str, int]:
        return host, port


def _forced_host(manager: redis.Sentinel) -> str | None:
    """The client's `force_master_ip`, which shows only in the answers of `discover_master`.

    So a copy of the client is asked, whose one sentinel is a stand-in that names no host.
    """
    state = {"ip": None, "port": 0}
    offline: Any = copy.copy(manager)
    offline.sentinels = [SimpleNamespace(sentinel_masters=lambda: {"": state})]
    offline.check_master_state = lambda *_: True
    host: str | None = offline.discover_master("")[0]
    return host
