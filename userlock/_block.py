"""The `with` block: it takes its users in order, and leaves nothing behind on any way out."""

from asyncio import _get_running_loop
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Generic, TypeVar

from ._engine import Engine
from ._errors import LockBusy, LockUnavailable, LockUsageError, UserLockError
from ._events import Event, EventKind
from ._hold import Hold
from ._lease import Lease, abandon, release
from ._options import Options
from ._ownership import Holdings, holdings_of, owned
from ._runtime.blocking import may_block, reentered, refuse_asyncio_task
from ._runtime.native import caller
from ._runtime.watched_exit import WatchedExit
from ._scope import Scope
from ._user import User
from ._waiting import Wait

T = TypeVar("T")

ANONYMOUS = ""  # the key of the lease in a block without users
LISTENERS_PATIENCE = 60.0


class Block(Generic[T]):
    """`users` is by key. `result` picks what `as` receives from the leases, also by key."""

    __slots__ = (
        "__weakref__", "_engine", "_entered", "_exit_watch", "_is_again", "_leases", "_options",
        "_result", "_users",
    )  # fmt: skip

    def __init__(
        self,
        engine: Callable[[], Engine],
        users: Mapping[str, User],
        options: Options,
        result: Callable[[Mapping[str, Lease]], T],
    ) -> None:
        self._engine = engine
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
                release([*self._leases.values()])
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
        release([*self._leases.values()])
        self._exit_watch = None

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = WatchedExit(_exit)

    def _abandon(self, _: object = None) -> None:
        abandon([*self._leases.values()])
        self._exit_watch = None

    def again(self) -> "Block[T]":
        """A block for those of this one's users that are not released yet."""
        users = {key: user for key, user in self._users.items() if self._leases[key]._open}
        block = Block(self._engine, users, self._options, self._result)
        block._is_again = True
        return block

    def _take_all(self) -> None:
        if _get_running_loop() is not None:
            refuse_asyncio_task()
        engine, owner, leases = self._engine(), caller(), self._leases
        mine = holdings_of(owner)
        keys, holdings = sorted(self._users), mine[-1]
        if not keys:
            lease = Lease(engine, engine.namespace, owner, holdings.leases, None)
            leases[ANONYMOUS] = lease
            holdings.leases[lease] = None
            if engine.reporter.listeners and not self._is_again:
                engine.reporter.emit(Event(EventKind.ANONYMOUS, label=self._options.label))
            return
        greatest_before = ""
        if holdings.leases or len(mine) > 1:
            greatest_before = max([each.greatest_key for each in mine])
        if keys[-1] > holdings.greatest_key:
            holdings.greatest_key = keys[-1]
        if greatest_before:
            # Re-entries first: they can't wait, and one that is refused should cost no round trip.
            keys = [key for key in keys if not self._reenter(key, engine, owner, mine)]
        if keys:
            self._take_new(keys, engine, owner, holdings, greatest_before)
        if len(leases) > 1:
            # Reversed, so that current() is the first user's lease: the giver's, not the taker's.
            for key in reversed([*self._users]):
                leases[key].check()  # it may have been lost during the wait for the next
                holdings.leases[leases[key]] = holdings.leases.pop(leases[key], None)

    def _take_new(
        self,
        keys: list[str],
        engine: Engine,
        owner: object,
        holdings: Holdings,
        greatest_before: str,
    ) -> None:
        if not may_block():
            raise reentered()
        started, outage, listeners = monotonic(), None, engine.reporter.listeners
        for key in keys:
            user = self._users[key]
            hold = Hold(engine.process, engine.address, key, user, self._options, engine.reporter)
            lease = Lease(engine, engine.namespace, owner, holdings.leases, hold)
            self._leases[key] = lease
            hold.levels.add(lease)
            holdings.leases[lease] = None  # already, as a hook or listener may take another
            wait = Wait(engine, hold, started, key is keys[-1] and not listeners)
            if key <= greatest_before:
                wait.may_queue = partial(_is_in_order, key, engine.namespace)
            outage = wait.run(outage)
            if hold.ended:
                raise hold.error(
                    LockUsageError, "another thread ended this request during its wait"
                )
            lease._waited = hold.waited = hold.began_at - started
        if listeners or len(keys) > 1:
            self._start_caps(keys, engine)

    def _start_caps(self, keys: list[str], engine: Engine) -> None:
        """max_hold is the handler's time, not that of the wait for other users or of listeners."""
        holds = [hold for key in keys if (hold := self._leases[key]._hold)]
        if engine.reporter.listeners:
            _cap(engine, holds, delay=LISTENERS_PATIENCE)  # one that hangs can't keep it for good
            for hold in holds:
                hold.report_start()
            _cap(engine, holds)
        else:
            _cap(engine, holds[:-1])

    def _reenter(self, key: str, engine: Engine, owner: object, mine: list[Holdings]) -> bool:
        # No generator here: an interrupt that lands in an abandoned one's clean-up is swallowed.
        running, outer = engine.table.running((engine.address, key)), None
        for level in [level for hold in running for level in hold.levels.copy()]:
            if True in [level in each.leases for each in mine]:
                outer = level
        if not isinstance(outer, Lease) or (hold := outer._hold) is None:
            return False
        wanted = Scope(self._options.resources, self._options.shared)
        if not hold.request.scope.covers(wanted):
            raise hold.error(
                LockUsageError,
                f"the caller holds {hold.request.scope} of {hold.request.key!r} and asks for "
                f"{wanted}, which could deadlock; ask for all of it in the outer block",
            )
        outer.check()
        lease = Lease(outer._engine, engine.namespace, owner, mine[-1].leases, hold)
        self._leases[key] = lease
        if is_in := hold.add_level(lease):
            mine[-1].leases[lease] = None
        return is_in

    def _report_refusal(self, kind: EventKind, error: UserLockError) -> None:
        label, waited = self._options.label, error.waited or 0.0
        engine = next(iter(self._leases.values()))._engine  # the lock may be closed by now
        engine.reporter.emit(Event(kind, error.user, label, waited, cause=error))


def _is_in_order(key: str, namespace: str) -> bool:
    """Waiting only ever for a greater key, nobody can be part of a cycle.

    This looks at every lease, so it is put off until `key` proves busy.
    """
    return False not in [key > each._hold.request.key for each in owned(namespace) if each._hold]


def _cap(engine: Engine, holds: Iterable[Hold], delay: float = 0.0) -> None:
    for hold in holds:
        hold.start_cap(delay)
        engine.keeper_of(hold).keep(hold)
