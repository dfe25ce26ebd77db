"""Background work for a lock's holds: renewing them, and giving up what callers could not.

It runs on a native thread with a connection of its own, so a blocked gevent hub can't stop it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from math import inf
from time import monotonic
from typing import TypeVar

from ._events import Reporter
from ._hold import TAKEN, Hold
from ._local import table
from ._runtime.worker import Worker, wait_until
from ._stores.base import Request, Store

T = TypeVar("T")

BATCH = 256
RETRY_PAUSE = 0.2
GIVE_UP_PATIENCE = 120.0  # a frozen server runs the acquires in its buffers when it thaws


class Keeper:
    """Callers reach it through single dict and deque operations, so no interrupt can jam it."""

    def __init__(
        self, callers_store: Callable[[], Store], reporter: Reporter, timeout: float
    ) -> None:
        self._timeout = timeout
        self._reporter = reporter
        self._callers_store = callers_store
        self._twinned: Store | None = None
        self._table = table.get()
        self._own_store: Store | None = None
        self._holds: dict[Hold, None] = {}
        self._handed_over: deque[Hold] = deque()
        self._owed: dict[Request, float] = {}  # releases, and when to stop trying
        self._next_release = 0.0
        self._closed = False
        self._worker = Worker(
            self._step, on_thread_end=self._disconnect, on_process_exit=self._drain
        )

    def keep(self, hold: Hold) -> None:
        self._holds[hold] = None
        if hold.due <= self._worker.wakes_at and not self._closed:
            self._worker.wake()

    def forget(self, hold: Hold) -> None:
        """Drop an ended hold from the process."""
        self._holds.pop(hold, None)
        self._table.leave(hold)
        hold.listed = False

    def give_up(self, hold: Hold) -> None:
        """Release in the store whatever the hold has there. If it has ended, forget it too."""
        if hold.request.needs_release or (hold.ended and hold.listed):
            self._handed_over.append(hold)
            self._worker.wake()

    def catch_up(self) -> None:
        """Try now for what is owed, and wait for that."""
        self._next_release = 0.0
        self._worker.wake()
        self._drain()

    def close(self) -> None:
        """Stop renewing, and try once more for what is owed."""
        self._closed = True
        self._worker.stop(patience=3 * self._timeout)

    def _drain(self) -> None:
        """After a KeyboardInterrupt, the process could be gone before its lock is given up."""
        wait_until(lambda: not self._handed_over and not self._owed, self._timeout)

    def _step(self) -> float | None:
        self._accept_handed_over()
        closed = self._closed
        next_renewal = None if closed else self._renew_due()
        if self._owed and (closed or monotonic() >= self._next_release):
            self._release_owed()
        if closed:
            self._owed.clear()
        if self._handed_over:
            return monotonic()
        if self._owed:
            return min(self._next_release, inf if next_renewal is None else next_renewal)
        return next_renewal

    def _accept_handed_over(self) -> None:
        while self._handed_over:
            hold = self._handed_over[0]
            if hold.ended:
                self.forget(hold)
                if hold.has_news():
                    self._reporter.later(hold.report_end)
            if hold.request.needs_release:
                self._owed[hold.request] = monotonic() + max(GIVE_UP_PATIENCE, hold.request.lease)
                self._next_release = 0.0
            self._handed_over.popleft()  # only now, or _drain() could see it in neither place

    def _renew_due(self) -> float | None:
        holds = list(self._holds.copy())
        now = monotonic()
        # Those that are nearly due go along, so that many leases need few round trips.
        due = [hold for hold in holds if hold.due <= now + hold.request.good_for / 20]
        for batch in _batches(sorted(due, key=lambda hold: hold.valid_until)):
            self._renew([hold for hold in batch if self._needs_renewal(hold)])
        return min((hold.due for hold in holds), default=None)

    def _needs_renewal(self, hold: Hold) -> bool:
        if hold.ended or self._report_if_lost(hold):
            hold.due = inf
            return False
        claim, hold.request.claim = hold.request.claim, None
        if claim is not None:
            sent_at, has_succeeded = claim
            if has_succeeded():
                hold.extend(sent_at, hold.request.lease)
                return False
        if hold.is_on_last_lease():
            hold.due = hold.valid_until
            return False
        return True

    def _renew(self, holds: list[Hold]) -> None:
        if not holds:
            return
        asked_at = monotonic()
        lengths = [min(hold.request.lease, hold.cap - asked_at) for hold in holds]
        answers = self._store().renew([(h.request, s) for h, s in zip(holds, lengths, strict=True)])
        for hold, seconds, renewed in zip(holds, lengths, answers, strict=True):
            if renewed:
                hold.extend(asked_at, seconds)
            elif renewed is None:
                pause = min(RETRY_PAUSE, hold.request.good_for / 10)
                hold.due = min(monotonic() + pause, hold.valid_until)
            elif not hold.ended:  # else its own release overtook this renewal
                hold.lose(TAKEN)
                hold.due = asked_at

    def _release_owed(self) -> None:
        for batch in _batches(list(self._owed)):
            answers = self._store().release(batch)
            for request, answer in zip(batch, answers, strict=True):
                if answer is not None:
                    del self._owed[request]
            if all(answer is None for answer in answers):
                break  # Redis is down, and renewals may be waiting
        now = monotonic()
        self._owed = {request: limit for request, limit in self._owed.items() if now < limit}
        self._next_release = now + RETRY_PAUSE

    def _report_if_lost(self, hold: Hold) -> bool:
        if not hold.loss():
            return False
        self._reporter.later(hold.report_loss)
        return True

    def _store(self) -> Store:
        # Opened here: a gevent socket works only in the thread that made it.
        if self._own_store is None or self._twinned is not self._callers_store():
            self._disconnect()
            self._twinned = self._callers_store()
            self._own_store = self._twinned.twin()
        return self._own_store

    def _disconnect(self) -> None:
        store, self._own_store = self._own_store, None
        if store is not None:
            store.close()


def _batches(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))
