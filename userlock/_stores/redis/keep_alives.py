"""Keeps this process's places in the queues, with one call for each user, while its waiters sleep.

If each waiter asked for itself, a few thousand of them would leave the process no time to serve
any. This thread decides nothing: when there is anything to decide, it wakes a waiter, who asks.
It also finds a reservation whose wake-up went unheard, so it polls while there is no subscription.
"""

from dataclasses import dataclass
from math import inf

from ..._runtime.clock import now
from ..._runtime.worker import Worker
from .. import base
from ..base import Busy, Place, Request
from ..per_server import PerServer
from ..waiters import Waiter, waiters
from .calls import KeepAliveCall
from .subscriber import Subscriber
from .transport.node import Node
from .transport.router import Router

BATCH = 256  # places in one call


def interval() -> float:
    """The seconds between keep-alives.

    A reservation ends when its place would have, and this leaves it over a second for early entry.
    """
    return base.PLACE_TTL * 0.535


@dataclass(slots=True, eq=False)
class Kept:
    """One waiter's place, from the answer that gave it until the waiter's next answer."""

    request: Request
    waiter: Waiter
    server: str
    primary: str
    kept_at: float
    recheck_at: float  # when a holder or a place that is in its way may have expired
    held_elsewhere: bool
    place: Place | None = None  # once a keep-alive has replaced the one in that answer
    is_asking: bool = False  # the waiter has taken over again
    has_offer: bool = False
    failed: KeepAliveCall | None = None


class KeepAlives:
    def __init__(self, servers: Node | Router, client_name: str, timeout: float) -> None:
        self.places: dict[str, Kept] = {}  # by token, in the order of arrival
        self.servers = servers
        self.subscriber = Subscriber(client_name, servers.is_primary, self._note_subscription)
        self.waiters = waiters.get()
        self._subscribed_at = inf
        self._senders = PerServer(lambda: _Sender(self, timeout))

    def keep(self, request: Request, queued: Busy) -> Busy:
        """Returns the answer, with a `recheck` that leaves the looking to the background."""
        if (waiter := self.waiters.get(request.token)) is None or queued.place is None:
            return queued
        kept_at, recheck_at = queued.place.kept_at, now() + queued.recheck
        where = (queued.server, queued.primary)
        kept = Kept(request, waiter, *where, kept_at, recheck_at, queued.held_elsewhere)
        self.places[request.token] = kept
        sender = self._senders[queued.server]
        sender.watch(kept)
        # The sender stops when the process begins to exit, and a later exit handler may wait.
        return queued._replace(recheck=base.POLL if sender.is_closed else inf)

    def _note_subscription(self, is_subscribed: bool) -> None:
        self._subscribed_at = now() if is_subscribed else inf
        for sender in self._senders.copy().values():
            sender.look_again()

    def due(self, kept: Kept) -> float:
        """When the next keep-alive is due. That is soon if a wake-up may have been missed."""
        if kept.kept_at > self._subscribed_at:
            return min(kept.kept_at + interval(), kept.recheck_at)
        return min(kept.kept_at + base.POLL, self._subscribed_at)

    def close(self) -> None:
        self.subscriber.close()
        self._senders.close()


class _Sender:
    """For the places on one server."""

    def __init__(self, keep_alives: KeepAlives, timeout: float) -> None:
        self._all = keep_alives
        self._timeout = timeout
        self._server = ""
        self._not_before = 0.0
        self.is_closed = False
        self._worker = Worker(self._step, on_process_exit=self.close)

    def watch(self, kept: Kept) -> None:
        self._server = kept.server
        if not self.is_closed:
            self._worker.wake_by(max(self._all.due(kept), self._not_before))

    def look_again(self) -> None:
        if self._all.places and not self.is_closed:
            self._worker.wake()

    def close(self) -> None:
        self.is_closed = True
        self._worker.stop(patience=3 * self._timeout)

    def _step(self) -> float | None:
        if now() < self._not_before and not self.is_closed:
            return self._not_before
        places = []
        for token, kept in self._all.places.copy().items():
            if token not in self._all.waiters:
                self._all.places.pop(token, None)
            elif kept.server == self._server and not kept.is_asking:
                places.append(kept)
        if self.is_closed or not places:
            return None
        due = min(map(self._all.due, places))
        if (started := now()) >= due:  # all go together, to share the round trip
            self._send(places)
            # However many places there are, polling must leave the process time to serve them.
            pause = max(base.POLL, len(places) / 10_000)
            self._not_before = started + min(pause, interval())
        return due

    def _send(self, places: list[Kept]) -> None:
        by_key: dict[str, list[Kept]] = {}
        for kept in places:
            if kept.waiter.is_asleep:
                by_key.setdefault(kept.request.key, []).append(kept)
            else:  # the waiter may be stuck in the user's own code, and unable to take its turn
                _hand_back(kept)
        batches = [
            queue[start : start + BATCH]
            for queue in filter(_can_take_turns, by_key.values())
            for start in range(0, len(queue), BATCH)
        ]
        calls = [KeepAliveCall([kept.request for kept in batch]) for batch in batches]
        if calls:
            self._all.servers.exchange(calls)
        for call, batch in zip(calls, batches, strict=True):
            self._record(call, batch)

    def _record(self, call: KeepAliveCall, batch: list[Kept]) -> None:
        if (result := call.result()) is None or call.server.endpoint != self._server:
            for kept in batch:  # each has an outage policy of its own to ask
                kept.failed = call
                _hand_back(kept)
            return
        self._all.subscriber.expect(call.server)  # or the subscriber would hang up in a while
        recheck_at = now() + result.recheck  # for each, as a woken waiter may give up
        for number, kept in enumerate(batch):
            kept.held_elsewhere = result.held_elsewhere
            # The waiter has a reservation, must queue again, or has yet to hear of a grace.
            if number in result.gone or kept.primary != call.primary.name:
                _hand_back(kept)
            else:
                kept.place, kept.kept_at = result.place, result.place.kept_at
                kept.recheck_at = recheck_at
        # Nobody announces the expiry of a dead holder. One waiter's acquire hands over for all.
        if not result.is_blocked:
            batch[0].waiter.wake()


def _hand_back(kept: Kept) -> None:
    kept.kept_at, kept.recheck_at = now(), inf  # or the place would stay due, and hurry the others
    kept.waiter.wake()


def _can_take_turns(queue: list[Kept]) -> bool:
    """A stalled process lets its places expire, or each would block the user for a reservation."""
    if False not in [kept.waiter.is_responsive(base.PLACE_TTL) for kept in queue]:
        return True
    for kept in queue:
        _hand_back(kept)  # a waiter that can still run keeps its place by itself
    return False
