"""The user's own code that runs when a connection opens, which may be on a thread of ours."""

from collections.abc import Callable
from typing import Any, TypeAlias

import redis

from ...._runtime import native
from ...._runtime.clock import now
from ...._runtime.completion import FORK_CHECK_INTERVAL, Completion

Credentials: TypeAlias = tuple[str] | tuple[str, str]


class HookFailed(redis.AuthenticationError):
    """A Redis error, so that it can't escape from a release, and never an outage."""


def guarded_connect_function(function: Callable[[Any], object]) -> Callable[[Any], None]:
    def on_connect(connection: Any) -> None:
        try:
            function(connection)
        except redis.RedisError:
            raise
        except Exception as error:
            raise HookFailed(f"the client's redis_connect_func raised {error!r}") from error

    return on_connect


class GuardedCredentials(redis.CredentialProvider):
    """Under gevent the provider runs in the application's hub, to which its sockets belong.

    A renewal must not depend on that hub, so while it is blocked the last credentials stand in.
    """

    def __init__(self, provider: redis.CredentialProvider, timeout: float) -> None:
        self._provider = provider
        self._timeout = timeout
        self._last: Credentials | None = None

    def get_credentials(self) -> Credentials:
        if (hub := native.application_hub()) is None:
            return self._ask()
        completion, failures = Completion(), list[HookFailed]()

        def ask() -> None:
            try:
                self._ask()
            except HookFailed as failure:
                failures.append(failure)
            completion.finish()

        native.spawn_in(hub, ask)
        deadline = now() + self._timeout / 4
        while not completion.is_done and not (self._last and now() > deadline):
            if hub.loop is None or now() > deadline + 10 * self._timeout:
                raise HookFailed("the credential provider gave no answer")
            completion.sleep(min(self._timeout / 4, FORK_CHECK_INTERVAL))
        if failures:
            raise failures[0]
        assert self._last is not None
        return self._last

    def _ask(self) -> Credentials:
        try:
            self._last = self._provider.get_credentials()
        except Exception as error:
            raise HookFailed("the credential provider failed") from error
        return self._last
