"""Opens TCP connections in bounded time, name lookup included.

redis-py's own lookup has no timeout. Under gevent it also waits for the hub's thread pool, even
for an IP address, and the application may be keeping that pool busy.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from os import getpid
from typing import Any

import redis

from ...._runtime import native
from ...._runtime.clock import now
from ...._runtime.completion import FORK_CHECK_INTERVAL, Completion
from ...._runtime.parker import ThreadParker

# Load balancers forget a connection that has been silent for a few minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_KEEPALIVE_OPTIONS = {getattr(socket, k): v for k, v in _KEEPALIVE.items() if hasattr(socket, k)}

_last_found: dict[tuple[str, int], list[Any]] = {}
_failed_at: dict[object, float] = {}  # by socket address


class _Dialing(redis.Connection):
    def _connect(self) -> socket.socket:
        timeout: Any = self.socket_timeout
        deadline = now() + timeout
        addresses = _look_up(self.host, self.port, self.socket_type, timeout)
        # The addresses share the time. If it runs out, the next attempt starts with the untried.
        addresses = sorted(addresses, key=lambda each: _failed_at.get(each[-1], 0))
        while True:
            share = max((deadline - now()) / len(addresses), timeout / 4)
            family, kind, protocol, _, address = addresses.pop(0)
            try:
                return self._dial(socket.socket(family, kind, protocol), address, share)
            except OSError as error:
                # After a refusal the next is tried anyway, as a pause may have used up the time.
                has_timed_out = str(error) == "timed out"
                is_callers_own = error.errno is None and not has_timed_out
                if is_callers_own or not addresses or (has_timed_out and now() > deadline):
                    raise

    def _dial(self, opened: socket.socket, address: Any, timeout: float) -> socket.socket:
        _failed_at[address] = now()
        try:
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in {**_KEEPALIVE_OPTIONS, **self.socket_keepalive_options}.items():
                opened.setsockopt(socket.IPPROTO_TCP, option, value)
            opened.settimeout(timeout)
            opened.connect(address)
            if self.pid != getpid():  # a forked child would log in on its parent's socket
                raise redis.ConnectionError("the process forked while it connected")
            opened.settimeout(self.socket_timeout)
        except BaseException:
            opened.close()
            raise
        _failed_at.pop(address, None)
        return opened


@cache
def with_dialer(connection_class: type) -> type:
    """The same class, with ours beneath it. TLS and a user's own overrides stay on top."""
    if connection_class is redis.Connection:
        return _Dialing
    if issubclass(connection_class, redis.Connection):
        return type(connection_class.__name__, (connection_class, _Dialing), {})
    return connection_class


def _look_up(host: str, port: int, family: int, timeout: float) -> list[Any]:
    """While the name server is silent, the addresses that it last gave stand in."""
    getaddrinfo: Callable[..., list[Any]] = native.unpatched(socket, "getaddrinfo")
    with suppress(socket.gaierror, UnicodeError):
        return getaddrinfo(host, port, family, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)

    # Without gevent's patch a thread's greenlets share a connection, so none may run meanwhile.
    completion = Completion(None if native.is_patched() else ThreadParker())
    failure: Exception = socket.gaierror(socket.EAI_AGAIN, "the name lookup timed out")
    found: list[Any] = []

    def look_up() -> None:
        nonlocal found, failure
        try:
            found = _last_found[host, port] = getaddrinfo(host, port, family, socket.SOCK_STREAM)
        except Exception as error:
            failure = error
        completion.finish()

    # A thread for each lookup, since a lookup that is stuck must not hold up the next.
    native.start_thread(look_up)
    deadline = now() + timeout * (0.75 if (host, port) in _last_found else 1)
    while not completion.is_done and now() < deadline:
        completion.sleep(min(deadline - now(), FORK_CHECK_INTERVAL))
    if not completion.is_done:
        completion.sleep(timeout / 20)  # the deadline may have passed in a pause of this process
    if not found and getattr(failure, "errno", None) == socket.EAI_AGAIN:
        found = _last_found.get((host, port), [])
    if found:
        return found
    if isinstance(failure, OSError):
        raise failure
    raise redis.RedisError(f"{host!r} is not a host name: {failure}")
