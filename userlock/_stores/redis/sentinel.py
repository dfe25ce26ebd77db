"""A Sentinel service: how it is given, and how a sentinel is asked for its primary."""

from collections.abc import Sequence
from typing import Any, Self

import redis
from redis.sentinel import MasterNotFoundError, SentinelConnectionPool

from ..._errors import LockUsageError
from .scout import Chart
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
        self.identity = f"sentinel {name!r} {sorted({s.place for s in sentinels})} {template.db}"
        places = ", ".join(each.place for each in sentinels)
        self.description = f"Sentinel service {name!r} at {places} (db {template.db})"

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
        is_tls = issubclass(pool.connection_class, redis.SSLConnection)
        plain_class = redis.SSLConnection if is_tls else redis.Connection
        return cls(
            pool.service_name,
            [Server(each.connection_class, each.connection_kwargs, timeout) for each in pools],
            Server(plain_class, pool.connection_kwargs, timeout, replicas),
            manager.min_other_sentinels,
            manager._force_master_ip,
        )

    def ask(self, connection: Any, seed: Server) -> Chart:
        connection.send_command("SENTINEL", "MASTER", self._name)
        fields = connection.read_response()
        state = dict(zip(fields[::2], fields[1::2], strict=True))
        if int(state[b"num-other-sentinels"]) < self._min_other_sentinels:
            raise MasterNotFoundError(f"the sentinel at {seed.place} knows too few others")
        # Unlike the answer above, this names the new primary as soon as it is promoted.
        connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        host, port = connection.read_response()
        return Chart(
            owners=[(self._forced_host or host.decode(), int(port))],
            epoch=int(state[b"config-epoch"]),
            is_doubtful=b"_down" in state[b"flags"],
        )

    def locate(self, host: str, port: int, told_by: Server) -> tuple[str, int]:
        return host, port
