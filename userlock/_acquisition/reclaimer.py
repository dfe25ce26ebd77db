"""Watches for a new primary while anything is held, and gets the locks back from it."""

from collections.abc import Callable, Sequence
from math import inf

from .._runtime.clock import now
from .._stores.base import Reclaiming, Store
from .acquisition import Acquisition, Loss
from .reporter import Reporter
from .states import State

WATCH_INTERVAL = 0.25
BATCH = 256


class Reclaimer:
    """For the renewer's thread, so that no renewal can race a reclaim."""

    def __init__(self, store: Callable[[], Store], reporter: Reporter) -> None:
        self._store = store
        self._reporter = reporter
        self._watched_at = -inf

    def step(self, acquisitions: Callable[[], Sequence[Acquisition]]) -> float:
        """Watch if that is due, and return when it is due next."""
        if now() < self._watched_at + WATCH_INTERVAL:
            return self._watched_at + WATCH_INTERVAL
        held = [each for each in acquisitions() if each.primary and each.state is State.HELD]
        # A grant shows its primary as well as a watch does, so short holds cost no watch.
        due = min([each.asked_at for each in held], default=inf) + WATCH_INTERVAL
        if now() < due:
            return due
        self._watched_at = now()
        for each in held:
            if each.is_claim_pending:  # the watch may block for longer than a reservation lasts
                each.confirm_claim()
        if isinstance(store := self._store(), Reclaiming):
            primaries = store.watch([each.request.key for each in held])
            pairs = zip(held, primaries, strict=True)
            moved = [each for each, primary in pairs if primary not in ("", each.primary)]
            for start in range(0, len(moved), BATCH):
                self._reclaim(store, moved[start : start + BATCH])
        return self._watched_at + WATCH_INTERVAL

    def _reclaim(self, store: Reclaiming, batch: Sequence[Acquisition]) -> None:
        # The new primary was seen before this look at each hold. So the release of a hold that
        # ends from now on goes to that primary too, and its tombstone stops a late reclaim.
        asked = {each: renewal for each in batch if (renewal := each.to_reclaim())}
        for acquisition, answer in zip(asked, store.reclaim([*asked.values()]), strict=True):
            if answer:
                acquisition.note_reclaim(answer)
                self._reporter.later(self._reporter.report_reclaims, acquisition)
            elif answer is False:
                acquisition.lose(Loss.FORGOTTEN)
                acquisition.postpone(-inf)  # the renewer reports the loss
