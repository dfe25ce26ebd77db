"""How to reach one Redis server: the user's address and credentials, with our own timeouts."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import redis
from redis._parsers import _RESP2Parser
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..._errors import LockUsageError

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
        self._given = dict(given)
        self._settings = {k: v for k, v in given.items() if not k.startswith(_NOT_COPIED)}
        self._settings.update(
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=Retry(NoBackoff(), 0),
            health_check_interval=0,
            protocol=2,
            encoding="utf-8",
            decode_responses=False,
        )
        if provider := given.get("credential_provider"):
            self._settings["credential_provider"] = _GuardedCredentials(provider)

        try:
            unopened = self.new_connection()
            self.db = int(unopened.db or 0)
        except (TypeError, ValueError, redis.RedisError) as error:
            raise LockUsageError(f"the Redis connection settings are wrong: {error}") from None
        self.is_unix = isinstance(unopened, redis.UnixDomainSocketConnection)
        self.address = (unopened.path, 0) if self.is_unix else (unopened.host, unopened.port)
        self.endpoint = unopened.path if self.is_unix else f"{unopened.host}:{unopened.port}"
        self.identity = f"server {self.endpoint} {self.db}"
        self.description = f"Redis at {self.endpoint} (db {self.db})"

    def at(self, address: Address, timeout: float | None = None) -> "Server":
        """Another server of the same deployment, with this one's credentials."""
        given = {**self._given, "host": address[0], "port": address[1]}
        server = Server(self._connection_class, given, timeout or self.timeout, self.replicas)
        server.is_routed = True
        return server

    def new_connection(self, *, polls: bool = False) -> Any:
        """A redis-py connection that is not open yet. `polls` is for one that uses `can_read`."""
        # With hiredis that calls select.poll(), which under gevent always switches greenlets.
        # redis-py has no public name for the parser that doesn't.
        parser = {"parser_class": _RESP2Parser} if polls else {}
        connection = self._connection_class(**self._settings, **parser)
        # No CLIENT SETINFO: a full server hangs up during those writes, before we read why.
        connection.driver_info = connection.lib_name = connection.lib_version = None
        return connection


class _GuardedCredentials(redis.CredentialProvider):
    """Makes a provider's failure a Redis error, so that it can't escape from a release."""

    def __init__(self, provider: redis.CredentialProvider) -> None:
        self._provider = provider

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        try:
            return self._provider.get_credentials()
        except Exception as error:
            raise redis.AuthenticationError("the credential provider failed") from error
