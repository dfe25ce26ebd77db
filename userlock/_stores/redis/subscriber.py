"""One subscription that wakes all of a process's waiters. Losing it costs latency only."""

from collections.abc import Callable

from redis import RedisError

from ..._runtime.clock import now
from ..._runtime.worker import LINGER, Worker
from .format import channel_of, deliver_wake_up
from .transport.connection import Connection
from .transport.server import Server
from .transport.stream import Stream, stream_of
from .transport.wire import command

READ_SLICE_MS = 50  # how soon the thread notices close()
RECONNECT_PAUSE = 0.5
HEARTBEAT = 2.0


class Subscriber:
    """It listens on any primary that has answered a waiter: a cluster passes messages around."""

    def __init__(
        self,
        client_name: str,
        is_primary: Callable[[Server], bool],
        on_change: Callable[[bool], None],
    ) -> None:
        self._on_change = on_change
        self._subscribe = command("SUBSCRIBE", channel_of(client_name))
        self._is_primary = is_primary
        self._answering: Server | None = None
        self._connection: Connection | None = None
        self._stream: Stream | None = None
        # gevent 24 crashes at exit if a thread is still reading one of its sockets.
        self._worker = Worker(
            self._listen, on_thread_end=self._disconnect, on_process_exit=self.close
        )
        self._needed_until = 0.0
        self._next_subscribe = 0.0
        self._confirm_by: float | None = None
        self._closed = False
        self._subscribed = False

    def expect(self, server: Server) -> None:
        """Note that a request waits on `server`."""
        self._answering = server
        self._needed_until = now() + LINGER
        if not self._subscribed and not self._closed:
            self._worker.wake()

    def close(self) -> None:
        self._closed = True
        timeout = self._answering.timeout if self._answering else 0
        self._worker.stop(patience=2 * timeout + READ_SLICE_MS / 1000)

    def _listen(self) -> float | None:
        started = now()
        if self._closed or started > self._needed_until or self._answering is None:
            self._disconnect()
            return None
        if self._stream is None and started < self._next_subscribe:
            return self._next_subscribe
        connection = self._connection = self._connection or Connection(self._answering)
        try:
            stream = self._stream or stream_of(connection.connected(), of_greenlets=False)
            self._stream = stream
            if started >= self._next_subscribe:
                # Subscribing again is the heartbeat: a dead connection looks like a quiet one.
                stream.write(self._subscribe)
                self._confirm_by = now() + connection.server.timeout
                self._next_subscribe = self._confirm_by + HEARTBEAT
            if not self._is_primary(connection.server):
                raise RedisError("this server has been replaced")
            if self._read(stream):
                # The wait in a read gives up the GIL at once, to the waiter that was woken.
                self._read(stream)
        except RedisError:
            self._disconnect()
            self._next_subscribe = now() + RECONNECT_PAUSE
        return started

    def _read(self, stream: Stream) -> bool:
        """Whether a wake-up has come."""
        is_overdue = self._confirm_by is not None and now() > self._confirm_by
        stream.wait(READ_SLICE_MS)
        if (replies := stream.read()) is None and is_overdue:
            raise RedisError("the subscription was not confirmed")
        has_woken = False
        for reply in replies or ():
            if isinstance(reply, RedisError):
                raise reply
            kind, _, message = reply
            if kind == b"subscribe":
                self._confirm_by = None
                self._set_subscribed(True)
            else:
                deliver_wake_up(message)
                has_woken = True
        return has_woken

    def _disconnect(self) -> None:
        connection, self._connection, self._stream = self._connection, None, None
        if connection is not None:
            connection.close()
        self._confirm_by = None
        self._next_subscribe = 0.0
        self._set_subscribed(False)

    def _set_subscribed(self, subscribed: bool) -> None:
        if subscribed != self._subscribed:
            self._subscribed = subscribed
            self._on_change(subscribed)
