"""The connection for claims, on which nobody waits for a reply."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from redis import exceptions

from .calls import Call
from .link import HUB_HAS_ENDED, Link, read_reply
from .server import Server

MOST_UNREAD = 16


class ClaimLink(Link):
    """Should a claim be lost, the first renewal stands in."""

    def __init__(self, server: Server) -> None:
        self._unread: deque[Call] = deque()
        self._knows_script = False
        super().__init__(server)

    def collect(self) -> None:
        """Read the replies that have come. It does not block, so any thread may call it."""
        if self._in_step and self._connection is not None:
            self._in_step = False
            with suppress(exceptions.RedisError, *HUB_HAS_ENDED):  # a failed read closes
                while self._unread and self._connection.can_read(0):
                    self._read_oldest(None)
                self._in_step = True

    def close(self) -> None:
        self._unread, self._knows_script = deque(), False
        super().close()

    def _round_trip(self, calls: Sequence[Call], being_handled: BaseException | None) -> list[Call]:
        connection = self.connected()
        self._refuse_if_inherited()
        if len(self._unread) >= MOST_UNREAD:
            while self._unread:
                self._read_oldest(being_handled)
        if not self._knows_script:  # nobody would hear a NOSCRIPT in time
            calls[0].send_source()
        connection.send_packed_command([call.start + call.arguments for call in calls], False)
        self._unread += calls
        self._knows_script = True
        for call in calls:
            call.finish(None, self.server)
        return []

    def _read_oldest(self, being_handled: BaseException | None) -> None:
        call = self._unread.popleft()
        call.reply = read_reply(self._connection, being_handled)
        self._knows_script = isinstance(call.reply, int)
