"""How to reach one Redis server: the user's address and credentials, with our own timeouts."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import SentinelManagedConnection

from ...._errors import LockUsageError
from .dialer import with_dialer
from .hooks import GuardedCredentials, guarded_connect_function

Address: TypeAlias = tuple[str, int]

# These tie a connection to the user's pool, or change how it retries and what it returns.
_NOT_COPIED = (
    "cache", "command_packer", "connection_pool", "himport_", "maint", "metadata_", "orig_",
    "oss_", "parser_class", "retry_on_", "timeout",
)  # fmt: skip


class Server:
    """`given` are a redis-py pool's connection settings. `replicas` must confirm each grant."""

    def __init__(
        self, connection_class: Any, given: Mapping[str, Any], timeout: float, replicas: int = 0
    ) -> None:
        self.timeout = timeout
        self.replicas = replicas
        self.is_routed = False  # a router follows its redirections
        self._connection_class = connection_class
        self.hangs_up_on_info = False
        self._given = dict(given)  # all the servers of a deployment share the guard below
        provider = given.get("credential_provider")
        if provider and not isinstance(provider, GuardedCredentials):
            self._given["credential_provider"] = GuardedCredentials(provider, timeout)
        self._settings = {k: v for k, v in self._given.items() if not k.startswith(_NOT_COPIED)}
        self._settings.update(
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=Retry(NoBackoff(), 0),
            health_check_interval=0,
            protocol=2,
            encoding="utf-8",
            decode_responses=False,
        )
        if function := given.get("redis_connect_func"):
            self._settings["redis_connect_func"] = guarded_connect_function(function)
        if issubclass(connection_class, SentinelManagedConnection):
            # Such a connection asks its pool where to go, and we have found that out already.
            self._settings["connection_pool"] = SimpleNamespace(
                is_master=True,
                check_connection=False,
                service_name="",
                get_master_address=lambda: self.address,
            )

        try:
            unopened = self.new_connection()
            self.db = int(unopened.db or 0)
        except (TypeError, ValueError, redis.RedisError) as error:
            raise LockUsageError(f"the Redis connection settings are wrong: {error}") from None
        self.is_unix = isinstance(unopened, redis.UnixDomainSocketConnection)
        address = (unopened.path, 0) if self.is_unix else (unopened.host, unopened.port)
        self.address: Address = address
        self.endpoint = unopened.path if self.is_unix else f"{unopened.host}:{unopened.port}"
        self.identity = f"server {self.endpoint} {self.db}"
        self.description = f"Redis at {self.endpoint} (db {self.db})"

    def at(self, address: Address, timeout: float | None = None) -> "Server":
        """Another server of the same deployment, with this one's credentials."""
        given = {**self._given, "host": address[0], "port": address[1]}
        server = Server(self._connection_class, given, timeout or self.timeout, self.replicas)
        server.is_routed = True
        return server

    def new_connection(self) -> Any:
        """A redis-py connection that is not open yet."""
        connection = with_dialer(self._connection_class)(**self._settings)
        # No CLIENT SETINFO: a full server hangs up during those writes, before we read why.
        connection.driver_info = connection.lib_name = connection.lib_version = None
        return connection
