"""The `with` block: it takes its users in order, and leaves nothing behind on any way out."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Generic, TypeVar

from . import _ownership
from ._engine import Engine
from ._errors import LockBusy, LockUnavailable, LockUsageError, UserLockError
from ._events import Event, EventKind
from ._hold import Hold
from ._lease import Lease, abandon, release
from ._options import Options
from ._runtime.blocking import is_in_asyncio_task, may_block, reentered
from ._runtime.watched_exit import WatchedExit
from ._scope import Scope
from ._user import User
from ._waiting import Wait

T = TypeVar("T")

ANONYMOUS = ""  # the key of the lease in a block without users
LISTENERS_PATIENCE = 60.0


class Block(Generic[T]):
    """`users` is by key. `result` picks what `as` receives from the leases, also by key."""

    def __init__(
        self,
        engine: Callable[[], Engine],
        namespace: Hashable,
        users: Mapping[str, User],
        options: Options,
        result: Callable[[Mapping[str, Lease]], T],
    ) -> None:
        self._engine = engine
        self._namespace = namespace
        self._users = users
        self._options = options
        self._result = result
        self._leases: dict[str, Lease] = {}
        self._entered = self._is_again = False
        self._exit_watch: object = None

    def __enter__(self) -> T:
        entered_before, self._entered = self._entered, True
        if entered_before:
            raise LockUsageError("this hold was entered before; call hold() again for each block")
        try:
            try:
                self._take_all()
                return self._result(self._leases)
            except LockBusy as busy:
                release(list(self._leases.values()))
                self._report_refusal(EventKind.BUSY, busy)
                raise
            except LockUnavailable as unavailable:
                self._abandon()
                self._report_refusal(EventKind.UNAVAILABLE, unavailable)
                raise
        except BaseException:
            self._abandon()
            raise

    def _exit(self, *_: object) -> None:
        release(list(self._leases.values()))
        _ownership.update()
        self._exit_watch = None

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = WatchedExit(_exit)

    def _abandon(self, _: object = None) -> None:
        abandon(list(self._leases.values()))
        self._exit_watch = None

    def _report_refusal(self, kind: EventKind, error: UserLockError) -> None:
        label, waited = self._options.label, error.waited or 0.0
        engine = next(iter(self._leases.values()))._engine  # the lock may be closed by now
        engine.reporter.emit(Event(kind, error.user, label, waited, cause=error))

    def again(self) -> "Block[T]":
        """A block for those of this one's users that are not released yet."""
        users = {key: user for key, user in self._users.items() if self._leases[key]._open}
        block = Block(self._engine, self._namespace, users, self._options, self._result)
        block._is_again = True
        return block

    def _take_all(self) -> None:
        if is_in_asyncio_task():
            raise LockUsageError(
                "a hold inside an asyncio task would block the event loop; "
                "run the handler in a thread, for example with asyncio.to_thread()"
            )
        engine, owner = self._engine(), _ownership.caller()
        if not self._users:
            self._leases[ANONYMOUS] = Lease(engine, self._namespace, owner, None)
            if engine.reporter.listeners and not self._is_again:
                engine.reporter.emit(Event(EventKind.ANONYMOUS, label=self._options.label))

        held = {
            lease._hold.request.key: lease
            for lease in _ownership.owned(self._namespace)
            if lease._hold is not None
        }
        # Re-entries first: they can't wait, and one that is refused should cost no round trip.
        new_keys = [key for key in sorted(self._users) if not self._reenter(held.get(key), owner)]
        if new_keys:
            self._take_new(new_keys, engine, owner, greatest_held=max(held, default=""))
        if len(self._leases) > 1:
            for lease in self._leases.values():
                lease.check()  # one may have been lost during the wait for the next
        # Reversed, so that current() is the first user's lease: the giver's, not the taker's.
        _ownership.update(*[self._leases[key] for key in reversed([*self._users] or [ANONYMOUS])])

    def _take_new(self, keys: list[str], engine: Engine, owner: object, greatest_held: str) -> None:
        if not may_block():
            raise reentered()
        started, outage = monotonic(), None
        taken: dict[Hold, BaseException | None] = {}  # with the outage it failed open under
        for key in keys:
            hold = Hold(engine.address, key, self._users[key], self._options, engine.reporter)
            lease = self._leases[key] = Lease(engine, self._namespace, owner, hold)
            hold.add_level(lease)
            # Waiting only ever for a greater key, nobody can be part of a cycle.
            is_capped = key == keys[-1] and not engine.reporter.listeners
            wait = Wait(engine, hold, started, in_order=key > greatest_held, capped=is_capped)
            outage = wait.run(outage)
            lease._waited = hold.waited = monotonic() - started
            taken[hold] = outage and (outage.__cause__ or outage)
        if not engine.reporter.listeners:
            _start_caps(engine, list(taken)[:-1])
            return
        # The listeners' time is not the handler's, but one that hangs can't keep the lock for good.
        _start_caps(engine, taken, delay=LISTENERS_PATIENCE)
        for hold, cause in taken.items():
            hold.report_start(cause)
        _start_caps(engine, taken)

    def _reenter(self, outer: Lease | None, owner: object) -> bool:
        if outer is None or (hold := outer._hold) is None:
            return False
        wanted = Scope(self._options.resources, self._options.shared)
        if not hold.request.scope.covers(wanted):
            raise hold.error(
                LockUsageError,
                f"the caller holds {hold.request.scope} of {hold.request.key!r} and asks for "
                f"{wanted}, which could deadlock; ask for all of it in the outer block",
            )
        outer.check()
        lease = self._leases[hold.request.key] = Lease(outer._engine, self._namespace, owner, hold)
        return hold.add_level(lease)


def _start_caps(engine: Engine, holds: Iterable[Hold], delay: float = 0.0) -> None:
    for hold in holds:
        hold.start_cap(delay)
        engine.keeper_of(hold).keep(hold)
