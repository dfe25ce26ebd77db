"""The running parts of one `UserLock` in one process, and how a hold ends."""

from collections.abc import Callable, Sequence
from time import monotonic

from tenacity import RetryCallState

from ._events import Listener, Reporter
from ._hold import TAKEN, Hold
from ._keeper import Keeper
from ._stores import Backend
from ._stores.base import Store, bells, ring_all_bells

RetryWait = Callable[[RetryCallState], float]


class Engine:
    def __init__(
        self,
        backend: Backend,
        timeout: float,
        retry_wait: RetryWait | None,
        listeners: tuple[Listener, ...],
    ) -> None:
        self.address = backend.address
        self.reporter = Reporter(listeners)
        self.store = backend.open(self.reporter.note_breaker)
        self._timeout = timeout
        self._keepers: dict[str, Keeper] = {}
        self.retry_wait = retry_wait
        self.closed = False

    def keeper_of(self, hold: Hold) -> Keeper:
        """Each shard has its own, so that a frozen one delays no other's renewals."""
        shard = hold.request.shard
        if (keeper := self._keepers.get(shard)) is None:
            spare = Keeper(lambda: self.store, self.reporter, self._timeout)
            keeper = self._keepers.setdefault(shard, spare)
            if self.closed:
                keeper.close()
        return keeper

    def release(self, holds: Sequence[Hold]) -> None:
        """Release ended holds in one round trip. What that doesn't settle goes to the keeper."""
        for hold in holds:
            self.keeper_of(hold).forget(hold)
            if hold.degraded:  # Redis was down, so waiting for it would only cost a timeout
                self.keeper_of(hold).give_up(hold)
        stored = [hold for hold in holds if hold.request.needs_release and not hold.degraded]
        answers = self.store.release([hold.request for hold in stored]) if stored else []
        for hold, found in zip(stored, answers, strict=True):
            if found is None:
                self.keeper_of(hold).give_up(hold)
            # Past its lease the grant may have expired after the block ended, which is no loss.
            elif not found and hold.began and monotonic() < hold.valid_until:
                hold.lose(TAKEN)
        for hold in holds:
            hold.report_end()

    def abandon(self, hold: Hold) -> None:
        """Release an ended hold in the background. This never blocks."""
        bells.get().pop(hold.request.token, None)
        self.keeper_of(hold).give_up(hold)

    def swap_store(self, store: Store) -> None:
        """For a test's outage: waiters and keepers go on with `store` at once."""
        self.store = store
        ring_all_bells()
        for keeper in self._keepers.copy().values():
            keeper.retry_now()

    def close(self) -> None:
        self.closed = True
        ring_all_bells()
        for keeper in self._keepers.copy().values():
            keeper.close()
        self.store.close()
        self.reporter.close(3 * self._timeout)
