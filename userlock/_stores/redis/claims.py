"""Early entry: a woken waiter sends its claim, and enters without waiting for the answer.

That saves a round trip for each hand-over. It is safe because the wake-up proves a reservation,
and the waiter counts on no more than that until the answer has been read. Should the claim be
lost, the first renewal does its work.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from redis import RedisError

from ..._runtime import native
from ..._runtime.clock import now
from ..._runtime.mutex import synchronized
from .. import base
from ..base import Busy, Granted, Offer, Request, margin
from .batcher import Batcher, Batchers
from .calls import Call, ClaimCall
from .connection import HUB_HAS_ENDED, Connection, read_reply
from .server import Server
from .wire import milliseconds

SHORTEST_RESERVATION = 1.0  # with less left, there might be no time to renew before it ends
MOST_UNREAD = 16


class _ClaimConnection(Connection):
    """A call is done as soon as it is sent, and gets its reply when somebody reads that."""

    def __init__(self, server: Server) -> None:
        self._unread: deque[Call] = deque()
        self._knows_script = False
        super().__init__(server, polls=True)

    def read_arrived(self) -> None:
        """It neither blocks nor switches greenlets, so any thread may call it, under a mutex."""
        if self._in_step and self._client is not None:
            self._in_step = False
            with suppress(RedisError, *HUB_HAS_ENDED):  # the next claim then reconnects
                while self._unread and self._client.can_read(0):
                    self._read_oldest(None)
                self._in_step = True

    def close(self) -> None:
        self._unread, self._knows_script = deque(), False
        super().close()

    def _round_trip(self, calls: Sequence[Call], being_handled: BaseException | None) -> list[Call]:
        client = self.connected()
        self._refuse_if_inherited()
        if len(self._unread) >= MOST_UNREAD:
            while self._unread:
                self._read_oldest(being_handled)
        if not self._knows_script:  # nobody would hear a NOSCRIPT in time
            calls[0].send_source()
        client.send_packed_command([call.start + call.arguments for call in calls], False)
        self._unread += calls
        self._knows_script = True
        for call in calls:
            call.finish(None, self.server)
        return []

    def _read_oldest(self, being_handled: BaseException | None) -> None:
        call = self._unread.popleft()
        call.reply = read_reply(self._client, being_handled)
        self._knows_script = isinstance(call.reply, int)


class SentClaim:
    __slots__ = ("_batcher", "_call", "_mutex")

    def __init__(self, call: Call, batcher: Batcher[_ClaimConnection], mutex: object) -> None:
        self._call = call
        self._batcher = batcher
        # After a stall, all holders ask at once. Each must wait for the one that is reading.
        self._mutex = mutex

    @synchronized
    def is_confirmed(self) -> bool:
        if self._call.reply is None:
            self._batcher.if_idle(self._batcher.connection.read_arrived)
        return bool(self._call.reply == 1)


class ClaimSender:
    """It has connections of its own, or a claim would wait for the release that it follows."""

    def __init__(self, server: Server) -> None:
        self._batchers = Batchers(lambda: _ClaimConnection(server))
        self._reading = native.new_reentrant_lock()

    def claim(self, request: Request, queued: Busy, offer: Offer) -> Granted | None:
        if (seconds := _time_reserved(queued, offer)) < SHORTEST_RESERVATION:
            return None
        call = ClaimCall(request, offer.fence)
        batcher = self._batchers.for_caller()
        batcher.exchange([call])
        if isinstance(call.reply, RedisError):
            return None
        claim = SentClaim(call, batcher, self._reading)
        seconds = min(seconds, request.lease)
        return Granted(offer.fence, seconds, queued.server, ticket=queued.ticket, claim=claim)

    def close(self) -> None:
        self._batchers.close()


def _time_reserved(queued: Busy, offer: Offer) -> float:
    """The seconds from now for which the offer's reservation is certain."""
    if queued.place is None:
        return 0
    kept_at, kept_us = queued.place
    # A wake-up can be late, and tell of a reservation that has ended since. The present one was
    # made after the place was last kept, and ends when that place would have.
    if offer.fence < kept_us or offer.ends_ms != kept_us // 1000 + milliseconds(base.PLACE_TTL):
        return 0
    return kept_at + base.PLACE_TTL - margin(base.PLACE_TTL) - now()
