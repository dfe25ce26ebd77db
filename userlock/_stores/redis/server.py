"""How to reach one Redis server: the user's address and credentials, with our own timeouts."""

import re
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from ..._errors import LockUsageError

# These tie a connection to the user's pool, or change how it retries and what it returns.
_NOT_COPIED = (
    "cache", "command_packer", "connection_pool", "himport_", "maint", "orig_", "oss_",
    "parser_class", "retry_on_", "timeout",
)  # fmt: skip


class Server:
    def __init__(self, target: object, timeout: float) -> None:
        pool = _pool_from_url(target) if isinstance(target, str) else _pool_of_client(target)
        given = pool.connection_kwargs
        self.timeout = timeout
        self._connection_class: Any = pool.connection_class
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
            db = int(unopened.db or 0)
        except (TypeError, ValueError, redis.RedisError) as error:
            raise LockUsageError(f"the Redis connection settings are wrong: {error}") from None
        self.is_unix = isinstance(unopened, redis.UnixDomainSocketConnection)
        place = unopened.path if self.is_unix else f"{unopened.host}:{unopened.port}"
        self.address = (place, db)
        self.description = f"Redis at {place} (db {db})"

    def new_connection(self) -> Any:
        """A redis-py connection that is not open yet."""
        connection = self._connection_class(**self._settings)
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


def _pool_from_url(url: str) -> redis.ConnectionPool:
    # No message quotes the URL or a parser's error: either could show the password.
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in ("redis", "rediss", "unix") or not rest:
        raise LockUsageError(
            "the URL must be redis://host:port/db, rediss://host:port/db, unix://path or memory://"
        )
    try:
        parts = urlsplit(url)
        # redis-py would read a path that is no number as db 0, and no host as localhost.
        addressed = parts.hostname and re.fullmatch(r"(/\d*/?)?", parts.path)
        cut_password = parts.fragment or "@" in re.sub(r"password=[^&]*", "", parts.query)
        if (parts.path if scheme == "unix" else addressed) and not cut_password:
            return redis.ConnectionPool.from_url(f"{scheme}://{rest}")
    except (TypeError, ValueError, redis.RedisError):
        pass
    raise LockUsageError(
        "the Redis URL is malformed: check its host, port, db number and options, "
        "and percent-escape any '/', '?' or '#' in the password"
    )


def _pool_of_client(client: object) -> redis.ConnectionPool:
    if not isinstance(client, redis.Redis):
        kind = type(client)
        raise LockUsageError(
            "UserLock needs a URL, 'memory://' or a blocking redis.Redis client for one server, "
            f"not {kind.__module__}.{kind.__qualname__}"
        )
    if isinstance(client.connection_pool, SentinelConnectionPool):
        raise LockUsageError("UserLock needs a client for one server; Sentinel is not supported")
    return client.connection_pool
