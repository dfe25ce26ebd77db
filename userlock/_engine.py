"""The running parts of one `UserLock` in one process, and how a hold ends."""

from collections.abc import Callable, Sequence
from time import monotonic

from tenacity import RetryCallState

from ._events import Listener, Reporter
from ._hold import TAKEN, Hold
from ._keeper import Keeper
from ._local import table
from ._runtime.process import this_process
from ._stores import Backend
from ._stores.base import Request, Store, waiting, wake_all

RetryWait = Callable[[RetryCallState], float]


class Engine:
    def __init__(
        self,
        backend: Backend,
        namespace: str,
        timeout: float,
        retry_wait: RetryWait | None,
        listeners: tuple[Listener, ...],
    ) -> None:
        self.address = backend.address
        self.namespace = namespace
        self.process, self.table, self.waiting = this_process(), table.get(), waiting.get()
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
        stored: dict[Request, Hold] = {}
        for hold in holds:
            request, keeper = hold.request, self.keeper_of(hold)
            keeper.forget(hold)
            if hold.degraded:  # Redis was down, so waiting for it would only cost a timeout
                keeper.give_up(hold)
            elif request.standing or request.in_doubt:
                stored[request] = hold
        if stored and (answers := self.store.release([*stored])) != [True]:
            for hold, found in zip(stored.values(), answers, strict=True):
                if found is None:
                    self.keeper_of(hold).give_up(hold)
                # Past its lease the grant may have expired after the block ended, which is no loss.
                elif not found and hold.began and monotonic() < hold.valid_until:
                    hold.lose(TAKEN)
        for hold in holds:
            if hold.has_news():
                hold.report_end()

    def abandon(self, hold: Hold) -> None:
        """Release an ended hold in the background. This never blocks."""
        self.waiting.pop(hold.request.token, None)
        self.keeper_of(hold).give_up(hold)

    def swap_store(self, store: Store) -> None:
        """For a test's outage: waiters and keepers go on with `store` at once."""
        self.store = store
        wake_all()

    def catch_up(self) -> None:
        for keeper in self._keepers.copy().values():
            keeper.catch_up()

    def close(self) -> None:
        self.closed = True
        wake_all()
        for keeper in self._keepers.copy().values():
            keeper.close()
        self.store.close()
        self.reporter.close(3 * self._timeout)
