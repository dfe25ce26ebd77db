"""One hold: it takes its users in order, and leaves nothing behind on any way out."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Generic, TypeVar

from .._acquisition.acquisition import Acquisition
from .._acquisition.manager import LockManager
from .._acquisition.states import State, Step
from .._acquisition.wait import Wait
from .._errors import LockBusy, LockClosed, LockUnavailable, LockUsageError
from .._events import Event, EventKind
from .._leases import freshness, keeping
from .._leases.lease import Lease, release, release_later
from .._leases.ownership import Holdings, holdings_of, mode_of_outer_hold, owned
from .._leases.units import UnitOfWork
from .._mode import Mode, ask, raise_if_enforcing
from .._options import MAX_COUNT, Options
from .._runtime.blocking import Reentered, may_block, refuse_to_block_others
from .._runtime.native import caller
from .._runtime.watched_exit import WatchedExit
from .._sql.database import BaseDatabase
from .._user import User, keys_to_take
from .taking import start_handlers_time, take

T = TypeVar("T")

ANONYMOUS = ""  # the key of the lease in a hold without users
_STRICTEST_FIRST = (Mode.ENFORCE, Mode.OBSERVE, Mode.OFF)


class Hold(Generic[T]):
    """One `with` statement, one guarded call, or one `take` of an adapter.

    `users` is by key. `result` picks what `as` receives from the leases, also by key.
    """

    def __init__(
        self,
        manager: Callable[[], LockManager],
        database: BaseDatabase | None,
        users: Mapping[str, User],
        options: Options,
        result: Callable[[Mapping[str, Lease]], T],
    ) -> None:
        self._manager = manager
        self._database = database
        self._users = users
        self._options = options
        self._result = result
        self._mode: Mode | None = None  # None leaves it to the lock's setting
        self._leases: dict[str, Lease] = {}
        self.arguments: Sequence[object] = ()  # of the handler, whose ORM objects may be stale
        self._borrowed: set[UnitOfWork] = set()  # those objects' sessions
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
            except (LockBusy, LockUnavailable) as refusal:
                self._clean_up_after(refusal)
                raise
        except BaseException:
            self._abandon()
            raise

    def _exit(self, _kind: object, _error: object, _traceback: object) -> None:
        leases = [*self._leases.values()]
        try:
            keeping.keep(leases)
            freshness.after_hold(leases, self._borrowed)
        finally:
            release(leases)
        self._exit_watch = None

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = WatchedExit(_exit)

    def again(self) -> "Hold[T]":
        """A further hold of the users that this one has not released yet."""
        users = {key: user for key, user in self._users.items() if self._leases[key]._is_open}
        hold = Hold(self._manager, self._database, users, self._options, self._result)
        hold._is_again = True
        return hold

    def leases_in_order(self) -> list[Lease]:
        """As its users were given, so the request's own comes first. Empty when anonymous."""
        return [self._leases[key] for key in self._users]

    def _take_all(self) -> None:
        manager, owner = self._manager(), caller()
        self._refuse_to_block_others(manager)
        mine = holdings_of(owner)
        holdings, leases = mine[-1], self._leases
        if not self._users:
            self._enter_anonymously(manager, owner, holdings)
            return

        # 1. Re-enter what the caller holds. That can't wait, and its refusal costs no round trip.
        spellings = self._by_plain_key()
        keys = sorted(spellings)
        greatest_before = max([each.greatest_key for each in mine])
        holdings.greatest_key = max(holdings.greatest_key, keys[-1])
        if greatest_before:
            keys = [key for key in keys if not self._reenter(key, spellings[key], manager, mine)]

        # 2. Take the others in the order of their keys, which everybody follows.
        if keys:
            if not may_block():
                raise Reentered
            for each in mine:
                if each.request is not None:
                    each.request.has_hold = True
            self._take_in_order(keys, spellings, manager, holdings, greatest_before)

        # 3. current() gives the newest lease. Reversed, that is the one of the user named first.
        for lease in reversed(self.leases_in_order()) if len(leases) > 1 else ():
            if lease._acquisition and lease._acquisition.request.key in keys:
                lease.check()  # it may have been lost during the wait for the next user
            lease._check_may_go_on()
            holdings.leases[lease] = holdings.leases.pop(lease, None)

    def _take_in_order(
        self,
        keys: list[str],
        spellings: dict[str, list[str]],
        manager: LockManager,
        holdings: Holdings,
        greatest_before: str,
    ) -> None:
        mode, wait = self._mode or self._choose_mode(manager), Wait(self._options)
        if self.arguments and mode is not Mode.OFF:
            self._borrowed = freshness.borrow_units_in(self.arguments)
        taken: list[Acquisition] = []
        for key in keys:
            given = spellings[key]
            kept = keeping.kept_for_caller((manager.address, key).__eq__)
            outer = keeping.lease_to_take_again(kept, self._options, mode) if kept else None
            if outer is not None and self._join(outer, given, holdings):
                continue
            manager.refuse_if_closed()
            if taken:  # the wait for the next user does not count towards the max_hold of the last
                manager.restart_max_hold([each for each in taken if each.max_hold_at < inf], inf)
            lease = self._new_lease(key, given, manager, holdings, mode)
            for each in kept:  # if it is released for this hold, its writes pass on to this one
                lease._all()[0].units |= each.units
            take(lease, wait, may_be_out_of_order=key <= greatest_before)
            taken += lease._all()
            if given[1:]:
                self._join(lease, given[1:], holdings)
        if taken:
            start_handlers_time(manager, taken)
        if mode is not Mode.OFF:
            freshness.refresh(next(iter(self._leases.values())))

    def _by_plain_key(self) -> dict[str, list[str]]:
        """Its users' keys, under the key of each one's plain spelling."""
        spellings: dict[str, list[str]] = {}
        for key, user in self._users.items():
            spellings.setdefault(keys_to_take(key, user)[0], []).append(key)
        return spellings

    def _new_lease(
        self, key: str, spellings: list[str], manager: LockManager, holdings: Holdings, mode: Mode
    ) -> Lease:
        """A lease on a new acquisition, which has yet to be taken."""
        user, options = self._users[spellings[0]], self._options
        acquisition = manager.new_acquisition(key, user, options, mode)
        for each in self._other_keys(spellings) if spellings != [key] else ():
            unlimited = options._replace(max_waiters=MAX_COUNT)  # the plain key has the queue
            other = manager.new_acquisition(each, user, unlimited, mode, main=acquisition)
            other.main, other.leases = acquisition, {acquisition}
            acquisition.other_spellings.append(other)
        lease = self._lease_on(acquisition, spellings[0], manager, holdings)
        acquisition.leases.add(lease)
        # This comes before the wait, as a hook or listener may take another lock.
        holdings.add(lease)
        return lease

    def _other_keys(self, spellings: list[str]) -> list[str]:
        """Those that these spellings take besides the plain one."""
        return sorted(
            {key for each in spellings for key in keys_to_take(each, self._users[each])[1:]}
        )

    def _lease_on(
        self, acquisition: Acquisition, key: str, manager: LockManager, holdings: Holdings
    ) -> Lease:
        lease = Lease(manager, manager.namespace, caller(), holdings.leases, acquisition)
        lease._user, lease._key = self._users[key], key
        self._leases[key] = lease
        if self._database is not None:
            user, reporter = self._users[key], manager.reporter
            lease._versions = self._database._versions_for(acquisition, user, reporter)
        return lease

    def _reenter(
        self, key: str, spellings: list[str], manager: LockManager, mine: list[Holdings]
    ) -> bool:
        # No generator here: an interrupt that lands in an abandoned one's clean-up is swallowed.
        running, outer = manager.table.running((manager.address, key)), None
        for lease in [lease for each in running for lease in (each.main or each).leases.copy()]:
            if True in [lease in holdings.leases for holdings in mine]:
                outer = lease
        if not isinstance(outer, Lease) or (acquisition := outer._acquisition) is None:
            return False
        if acquisition.state is State.UNLOCKED and outer._manager is not manager:
            return False  # another UserLock's mode took no lock, and this one's may want it
        held = acquisition.request.scope
        if not held.covers(wanted := self._options.scope):
            message = (
                f"the caller holds {held} of {key!r} and asks for {wanted}, which could deadlock; "
                "ask for all of it in the outer hold"
            )
            raise_if_enforcing(acquisition.mode, acquisition.error(LockUsageError, message))
        outer._check_may_go_on()
        return self._join(outer, spellings, mine[-1])

    def _join(self, outer: Lease, keys: list[str], holdings: Holdings) -> bool:
        """Give each key a lease beside `outer`. False if another thread has just released that."""
        acquisition = outer._all()[0]
        for key in keys:
            inner = self._lease_on(acquisition, key, outer._manager, holdings)
            inner._versions = inner._versions or outer._versions
            inner._is_covered = acquisition.request.scope.covers(self._options.scope)
            if not acquisition.add_lease(inner):
                return False
            holdings.add(inner)
        return True

    def _refuse_to_block_others(self, manager: LockManager) -> None:
        try:
            refuse_to_block_others()
        except LockUsageError as error:  # a wait would block others, but only ENFORCE waits
            self._mode = self._mode or self._choose_mode(manager)
            raise_if_enforcing(self._mode, error)

    def _enter_anonymously(self, manager: LockManager, owner: object, holdings: Holdings) -> None:
        if manager.closed and not owned(manager.namespace):
            raise LockClosed
        lease = Lease(manager, manager.namespace, owner, holdings.leases, None)
        self._leases[ANONYMOUS] = lease
        holdings.add(lease)
        if manager.reporter.listeners and not self._is_again:
            manager.reporter.emit(Event(EventKind.ANONYMOUS, label=self._options.label))

    def _choose_mode(self, manager: LockManager) -> Mode:
        """A nested hold keeps the outer one's, so that a switch never splits a request."""
        if (mode := mode_of_outer_hold(manager)) is not None:
            return mode
        if isinstance(manager.mode, Mode):
            return manager.mode
        modes = [ask(manager.mode, user, self._options.label) for user in self._users.values()]
        return min(modes, key=_STRICTEST_FIRST.index, default=Mode.OFF)

    def _clean_up_after(self, refusal: LockBusy | LockUnavailable) -> None:
        leases, is_busy = self._give_up(), isinstance(refusal, LockBusy)
        # With Redis down, waiting for the releases would only add a timeout.
        (release if is_busy else release_later)(leases)
        freshness.after_hold(leases, self._borrowed)
        if not [each for each in owned() if each._user]:
            freshness.note_unlocked(is_refused=False)  # its caller may catch this, and go on
        if isinstance(refusal, LockClosed):
            return
        kind = EventKind.BUSY if is_busy else EventKind.UNAVAILABLE
        holders = refusal.holders if isinstance(refusal, LockBusy) else ()
        about = (refusal.user, self._options.label, refusal.waited or 0.0, 0.0, refusal)
        leases[-1]._manager.reporter.emit(
            Event(kind, *about, holders[0].label if holders else None)
        )

    def _abandon(self, _: object = None) -> None:
        release_later(self._give_up())
        self._exit_watch = None

    def _give_up(self) -> list[Lease]:
        """Stop waiting. Only the request's own thread may, or another once that one has left.

        Otherwise a further attempt could take the lock after it has been released.
        """
        leases = [*self._leases.values()]
        for acquisition in [each for lease in leases for each in lease._all()]:
            if not acquisition.is_inherited:
                acquisition.step(Step.GIVE_UP)
        return leases
