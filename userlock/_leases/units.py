"""Units of work: the transactions and sessions that a hold's data passes through."""

import weakref
from contextvars import ContextVar

from .._mode import Mode
from .._runtime.native import caller
from .lease import Lease, release, release_later
from .ownership import new_request_of_caller, owned, requests_of_caller
from .requests import Request

# A context can be copied to another thread, and a session can be handed to one. So a unit counts
# as the caller's only if it is in here and the caller was also the last to use it.
_used: ContextVar[tuple[weakref.ref["UnitOfWork"], ...]] = ContextVar("userlock.units", default=())


class UnitOfWork:
    """Something whose changes are stored together, such as an ORM's session.

    Subclass it, give each session of your library one, and call `use` and `end`. A hold then has
    the session read its data again, and keeps its user locked until the session's changes are
    stored. Let only the session refer to this object, so that a dropped session ends the keeping.
    """

    def __init__(self) -> None:
        self._reference = weakref.ref(self)
        self._user_id = 0
        self._request: weakref.ref[Request] | None = None
        self._borrower_ids: set[int] = set()  # whose guards have found it among their arguments
        self._users_lease: Lease | None = None  # of a hold that its user has begun
        self._refreshed_for: Lease | None = None  # the last hold that had it read again
        self._generation = 0  # how often it has ended
        self._kept: dict[Lease, None] = {}  # oldest first; a lease takes itself out

    def use(self) -> None:
        """Note that the running thread or greenlet uses it now."""
        own_id, request = id(caller()), new_request_of_caller()
        if own_id != self._user_id and own_id in self._borrower_ids:
            self._borrower_ids.add(self._user_id)  # who may well go on using it
        self._user_id = own_id
        self._request = None if request is None else weakref.ref(request)
        self._add_to_context()

    def end(self) -> None:
        """Note that its changes are committed or given up, which releases the users kept for it."""
        self._generation += 1
        if self._kept:
            release([*self._kept])

    def is_covered(self) -> bool:
        """Whether a user is locked for it, by a hold of the caller's or until it ends."""
        held = [lease._acquisition for lease in owned()]
        return bool(self._kept) or True in [e.mode is not Mode.OFF for e in held if e is not None]

    def is_idle(self) -> bool:
        """Whether holds may forget it until its next `use`."""
        return False

    def has_changes(self) -> bool:
        """Whether it has changes that it has not sent to its store. Every hold's end asks this."""
        return False

    def before_wait(self) -> None:
        """The caller is about to wait for a lock. Give up what other requests may need."""

    def after_wait(self) -> None:
        """That wait is over, with or without the lock."""

    def refresh(self) -> None:
        """The caller has got a lock. Have what was loaded earlier read again, but keep changes."""

    def after_hold(self) -> None:
        """The hold for which `refresh` was last called has ended."""

    def note_unlocked(self, *, is_refused: bool) -> None:
        """The caller's request has not got a lock. If `is_refused`, its handler will not run."""

    def before_commit(self) -> None:
        """Call this before the library begins to commit, while it can still run a query."""
        for request in requests_of_caller():
            if request.watch is not None and not request.has_hold and self._may_write():
                request.watch.prepare()

    def _may_write(self) -> bool:
        return self.has_changes()

    def _drop_snapshot(self) -> None:
        """Comes before any unit's `refresh`, whose queries must not see the old snapshot."""

    def _expect_flush(self, leases: list[Lease]) -> None:
        """Have its unsaved changes checked for these leases, although they are written later."""

    def _note_write(self) -> None:
        for lease in owned():
            if lease._acquisition is not None:
                lease._acquisition.units[self._reference] = self._generation

    def _add_to_context(self) -> None:
        if self._reference not in (used := _used.get()):
            others = [each for each in used if (unit := each()) is not None and unit._matters()]
            _used.set((*others, self._reference))

    def _matters(self) -> bool:
        return bool(self._kept or self._borrower_ids) or not self.is_idle()

    def _is_borrowed(self) -> bool:
        """Whether the caller is not the one who last used it, and who may be using it right now."""
        return self._user_id != id(caller())

    def _counts_for(self, caller_id: int) -> bool:
        if self._user_id == caller_id:
            return True
        lease = self._users_lease
        is_in_use = lease is not None and lease._is_open and id(lease._owner) == self._user_id
        return caller_id in self._borrower_ids and not is_in_use

    def _is_of_this_request(self) -> bool:
        """Another request on the same thread waits for its kept users, unless it has used it."""
        request = new_request_of_caller()
        return request is None or request is (self._request and self._request())

    def __del__(self) -> None:
        if kept := vars(self).get("_kept"):
            release_later([*kept])


def units_of_caller() -> list[UnitOfWork]:
    """Those that this thread or greenlet, in this context, has borrowed or was the last to use.

    The oldest comes first.
    """
    if not (used := _used.get()):
        return []
    own_id = id(caller())
    return [unit for each in used if (unit := each()) is not None and unit._counts_for(own_id)]
