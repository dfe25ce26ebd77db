"""Renews the leases on one server, has them reclaimed, and notices those that are lost.

It runs on a native thread with a connection of its own, so a blocked gevent hub can't stop it.
"""

from collections.abc import Callable
from math import inf

from .._runtime.clock import now
from .._runtime.worker import Worker
from .._stores.base import Renewal, Store
from .acquisition import Acquisition, Loss
from .reclaimer import Reclaimer
from .reporter import Reporter
from .states import OVER

BATCH = 256
RETRY_PAUSE = 0.2


class Renewer:
    """Callers reach it through single dict operations, so no interrupt can leave it locked."""

    def __init__(self, store: Callable[[], Store], reporter: Reporter, timeout: float) -> None:
        self._store = store
        self._reporter = reporter
        self._timeout = timeout
        self._watched: dict[Acquisition, None] = {}
        self._reclaimer = Reclaimer(store, reporter)
        self._closed = False
        self._worker = Worker(self._step)

    def watch(self, acquisition: Acquisition) -> None:
        """Call it again whenever the acquisition has become due sooner."""
        self._watched[acquisition] = None
        if acquisition.state in OVER:  # another thread has released it, and found nothing to forget
            self.forget(acquisition)
        elif acquisition.due <= self._worker.wakes_at and not self._closed:
            self._worker.wake()

    def forget(self, acquisition: Acquisition) -> None:
        self._watched.pop(acquisition, None)

    def end_when_idle(self) -> None:
        """From now on, the thread lives only while there is something to renew."""
        self._worker.stop(patience=0)

    def close(self) -> None:
        self._closed = True
        self._worker.stop(patience=3 * self._timeout)

    def _step(self) -> float | None:
        if self._closed:
            return None
        next_watch = self._reclaimer.step(self._all)
        watched, moment = self._all(), now()
        if any(each.due <= moment for each in watched):
            # Those that are nearly due go along, so that many leases need few round trips.
            due = [each for each in watched if each.due <= moment + self._length_of(each) / 20]
            self._renew_in_batches(sorted(due, key=lambda each: each.valid_until))
        return min(next_watch, *[each.due for each in watched]) if watched else None

    def _all(self) -> list[Acquisition]:
        return [*self._watched.copy()]

    def _renew_in_batches(self, due: list[Acquisition]) -> None:
        for start in range(0, len(due), BATCH):
            if batch := [each for each in due[start : start + BATCH] if self._needs_renewal(each)]:
                self._renew(batch)
                self._reclaimer.step(self._all)  # each batch can take a timeout

    def _needs_renewal(self, acquisition: Acquisition) -> bool:
        if loss := acquisition.loss():
            self._reporter.later(self._reporter.report_loss, acquisition)
        if loss or acquisition.state in OVER:
            self.forget(acquisition)
            return False
        if acquisition.confirm_claim():
            return False
        if acquisition.is_on_last_lease():  # as a degraded one always is
            acquisition.postpone(inf)
            return False
        return True

    def _renew(self, batch: list[Acquisition]) -> None:
        asked_at = now()
        renewals = [
            Renewal(
                each.request,
                each.fence,
                min(each.request.lease, each.max_hold_at - asked_at),
                each.primary,
            )
            for each in batch
        ]
        answers = self._store().renew(renewals)
        for acquisition, renewal, is_renewed in zip(batch, renewals, answers, strict=True):
            length = self._length_of(acquisition)
            if is_renewed:
                acquisition.extend(asked_at, min(renewal.seconds, length))
            elif is_renewed is None:
                acquisition.postpone(now() + min(RETRY_PAUSE, length / 10))
            else:  # this does nothing if the hold has ended, and its release overtook the renewal
                acquisition.lose(Loss.TAKEN)
                acquisition.postpone(asked_at)

    def _length_of(self, acquisition: Acquisition) -> float:
        return min(acquisition.request.lease, self._store().longest_grant)
