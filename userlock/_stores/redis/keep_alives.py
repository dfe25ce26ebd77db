"""Keeps this process's places in the queues, with one call for each user, while its waiters sleep.

If each waiter asked for itself, a few thousand of them would leave the process no time to serve
any. This thread decides nothing: when there is anything to decide, it wakes a waiter, who asks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

from ..._runtime.clock import now
from ..._runtime.worker import Worker
from .. import base
from ..base import Busy, Place, Request
from ..per_server import PerServer
from ..waiters import Waiter, waiters
from .calls import Call, KeepAliveCall

BATCH = 256  # places in one call


def interval() -> float:
    """So that a reservation, which ends when its place would have, lasts for over a second."""
    return base.PLACE_TTL * 0.475


@dataclass(slots=True, eq=False)
class Kept:
    """One waiter's place, from the answer that gave it until the waiter's next answer."""

    request: Request
    waiter: Waiter
    server: str
    kept_at: float
    held_elsewhere: bool
    place: Place | None = None  # once a keep-alive has replaced the one in that answer


class KeepAlives:
    def __init__(self, exchange: Callable[[Sequence[Call]], None], timeout: float) -> None:
        self.places: dict[str, Kept] = {}  # by token, in the order of arrival
        self._waiters = waiters.get()
        self._senders = PerServer(partial(_Sender, self.places, exchange, timeout))

    def keep(self, request: Request, queued: Busy) -> Busy:
        """Returns the answer, with a `recheck` that leaves the keep-alives to the background."""
        if (waiter := self._waiters.get(request.token)) is None or queued.place is None:
            return queued
        kept = Kept(request, waiter, queued.server, queued.place.kept_at, queued.held_elsewhere)
        self.places[request.token] = kept
        self._senders[queued.server].watch(kept)
        return queued if _is_soon(queued.recheck) else queued._replace(recheck=inf)

    def close(self) -> None:
        self._senders.close()


class _Sender:
    """For the places on one server."""

    def __init__(
        self, places: dict[str, Kept], exchange: Callable[[Sequence[Call]], None], timeout: float
    ) -> None:
        self._places = places
        self._exchange = exchange
        self._timeout = timeout
        self._waiters = waiters.get()
        self._server = ""
        self._not_before = 0.0
        self._closed = False
        self._worker = Worker(self._step, on_process_exit=self.close)

    def watch(self, kept: Kept) -> None:
        self._server = kept.server
        if not self._closed:
            self._worker.wake_by(kept.kept_at + interval())

    def close(self) -> None:
        self._closed = True
        self._worker.stop(patience=3 * self._timeout)

    def _step(self) -> float | None:
        places = []
        for token, kept in self._places.copy().items():
            if token not in self._waiters:
                self._places.pop(token, None)
            elif kept.server == self._server:
                places.append(kept)
        if self._closed or not places:
            return None
        due = max(min([kept.kept_at for kept in places]) + interval(), self._not_before)
        if now() >= due:  # all go together, to share the round trip
            self._not_before = now() + interval() / 2
            self._send(places)
        return due

    def _send(self, places: list[Kept]) -> None:
        by_key: dict[str, list[Kept]] = {}
        for kept in places:
            by_key.setdefault(kept.request.key, []).append(kept)
        batches = [
            queue[start : start + BATCH]
            for queue in filter(_can_take_turns, by_key.values())
            for start in range(0, len(queue), BATCH)
        ]
        calls = [KeepAliveCall([kept.request for kept in batch]) for batch in batches]
        if calls:
            self._exchange(calls)
        for call, batch in zip(calls, batches, strict=True):
            self._record(call, batch)

    def _record(self, call: KeepAliveCall, batch: list[Kept]) -> None:
        if (result := call.result()) is None or call.server.endpoint != self._server:
            for kept in batch:  # each has an outage policy of its own to ask
                kept.waiter.wake()
            return
        for number, kept in enumerate(batch):
            kept.held_elsewhere = result.held_elsewhere
            if number in result.gone:  # it has a reservation, or must queue again
                kept.waiter.wake()
            else:
                kept.place, kept.kept_at = result.place, result.place.kept_at
        # Nobody announces the expiry of a dead holder. One waiter's acquire hands over for all.
        if _is_soon(result.blocked_for):
            batch[0].waiter.wake()


def _can_take_turns(queue: list[Kept]) -> bool:
    """A stalled process lets its places expire, or each would block the user for a reservation."""
    if False not in [kept.waiter.is_responsive(interval()) for kept in queue]:
        return True
    for kept in queue:
        if now() > kept.kept_at + base.PLACE_TTL - interval() / 2:
            kept.waiter.wake()  # one that can still run keeps its place by itself
    return False


def _is_soon(seconds: float) -> bool:
    """Whether the next keep-alive could come too late for something so many seconds away."""
    return seconds < interval() * 1.05
