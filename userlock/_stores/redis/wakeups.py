"""One subscription that wakes all of a process's waiters. Losing it costs latency only."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from redis import RedisError, exceptions

from ..._runtime.process import this_process
from ..._runtime.worker import LINGER, Worker
from ..base import wake_all
from .link import Link
from .record import channel_of, pass_on
from .server import Server

READ_SLICE = 0.05  # how soon the thread notices close()
RECONNECT_PAUSE = 0.5
HEARTBEAT = 2.0


class Wakeups:
    """It listens on any primary that has answered a waiter: a cluster passes messages around."""

    def __init__(self, is_primary: Callable[[Server], bool]) -> None:
        self._is_primary = is_primary
        self._answering: Server | None = None
        self._link: Link | None = None
        # gevent 24 crashes at exit if a thread is still reading one of its sockets.
        self._worker = Worker(self._listen, on_thread_end=self._hang_up, on_process_exit=self.close)
        self._needed_until = 0.0
        self._next_subscribe = 0.0
        self._confirm_by: float | None = None
        self._closed = False
        self._subscribed = False

    def expect(self, server: Server) -> bool:
        """Note that a request waits on `server`, and say whether its wake-up would be heard now."""
        self._answering = server
        self._needed_until = monotonic() + LINGER
        if not self._subscribed and not self._closed:
            self._worker.wake()
        return self._subscribed

    def close(self) -> None:
        self._closed = True
        timeout = self._answering.timeout if self._answering else 0
        self._worker.stop(patience=2 * timeout + READ_SLICE)

    def _listen(self) -> float | None:
        now = monotonic()
        if self._closed or now > self._needed_until or self._answering is None:
            self._hang_up()
            return None
        link = self._link = self._link or Link(self._answering)
        try:
            if now >= self._next_subscribe:
                # Subscribing again is the heartbeat: a dead connection looks like a quiet one.
                link.connected().send_command("SUBSCRIBE", channel_of(this_process().name))
                link.connected()._sock.settimeout(READ_SLICE)  # can_read() would cost three calls
                self._confirm_by = monotonic() + link.server.timeout
                self._next_subscribe = self._confirm_by + HEARTBEAT
            elif not self._subscribed and self._confirm_by is None:
                self._link = None
                return self._next_subscribe
            if not self._is_primary(link.server):
                raise RedisError("this server has been replaced")
            self._read(link.connected())
        except RedisError:
            self._hang_up()
            self._next_subscribe = monotonic() + RECONNECT_PAUSE
        return now

    def _read(self, connection: Any) -> None:
        try:
            kind, _, message = connection.read_response(disconnect_on_error=False)
        except exceptions.TimeoutError:  # the parser keeps what it has of a message
            if self._confirm_by is not None and monotonic() > self._confirm_by:
                raise RedisError("the subscription was not confirmed") from None
            return
        if kind == b"subscribe":
            self._confirm_by = None
            self._set_subscribed(True)
        else:
            pass_on(message)

    def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()
        self._confirm_by = None
        self._next_subscribe = 0.0
        self._set_subscribed(False)

    def _set_subscribed(self, subscribed: bool) -> None:
        if subscribed != self._subscribed:
            self._subscribed = subscribed
            # Each has missed a wake-up until now, or would from now on: let it look for itself.
            wake_all()
