"""Writing commands and reading replies on an open connection, without ever blocking.

redis-py can only block, and then a second caller could not write while the first one reads: TLS
allows one thread at a time in a connection.
"""

import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, Protocol

from redis import exceptions

from ...._runtime.sockets import wait_for_input
from .wire import parse

_MOST_FOR_ONE_READ = 65536
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Stream(Protocol):
    """For one caller at a time, except that another may `wait`. Failures are `RedisError`s."""

    wait: Callable[[int], object]
    """Return when there may be something to read, or after so many milliseconds."""
    unwritten: bytes

    def write(self, commands: bytes) -> None:
        """What the system does not take now is kept, for the next call."""

    def read(self) -> list[Any] | None:
        """The replies that are complete, with errors as values. None if not a byte has come."""


def stream_of(client: Any, *, of_greenlets: bool) -> Stream:
    """Takes over an open redis-py connection."""
    if hasattr(client._sock, "recv"):  # redis-py has no public name for its socket
        return _SocketStream(client._sock, of_greenlets=of_greenlets)
    return _InProcessStream(client)


class _SocketStream:
    def __init__(self, opened: socket.socket, *, of_greenlets: bool) -> None:
        opened.setblocking(False)
        self._is_tls = hasattr(opened, "cipher")
        self._socket = opened
        self._unparsed = self.unwritten = b""
        self.wait = wait_for_input(opened.fileno(), of_greenlets=of_greenlets)

    def write(self, commands: bytes) -> None:
        self.unwritten = rest = self.unwritten + commands
        try:
            while rest and (count := self._socket.send(rest)):
                self.unwritten = rest = rest[count:]
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            raise _broken(error) from error

    def read(self) -> list[Any] | None:
        data = b""
        try:
            while more := self._socket.recv(_MOST_FOR_ONE_READ):
                data += more
                if len(more) < _MOST_FOR_ONE_READ and not self._is_tls:  # TLS gives single records
                    break
        except _WOULD_BLOCK:
            if not data:
                return None
        except OSError as error:
            broken = _broken(error)
            if not data:
                raise broken from error
        if not data:
            raise exceptions.ConnectionError("Connection closed by server.")
        replies, self._unparsed = parse(self._unparsed + data)
        return replies


class _InProcessStream:
    """For a connection class without a socket, such as the one of fakeredis in a user's tests."""

    unwritten = b""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.wait: Callable[[int], object] = lambda _: time.sleep(0.001)

    def write(self, commands: bytes) -> None:
        self._client.send_packed_command([commands])

    def read(self) -> list[Any] | None:
        try:
            return [self._client.read_response()] if self._client.can_read(0) else None
        except exceptions.ResponseError as error:
            return [error]


def _broken(error: OSError) -> Exception:
    if error.errno is None and not isinstance(error, ssl.SSLError):
        raise error  # no socket's, but the caller's own, from a signal handler
    error.__context__ = None  # whatever this caller is handling is no concern of the others
    return exceptions.ConnectionError(f"the connection broke: {error}")
