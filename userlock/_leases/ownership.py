"""The one record of which leases the running thread or greenlet owns."""

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from .._acquisition.acquisition import Acquisition
from .._acquisition.manager import LockManager
from .._errors import LockUsageError
from .._mode import Mode, raise_if_enforcing
from .._runtime.finalizers import call_in_finalizer, watch_for_drop
from .._runtime.native import caller
from .._user import Guest
from .lease import Lease
from .requests import Request

Y = TypeVar("Y")
S = TypeVar("S")
R = TypeVar("R")


NOBODY = 0


class Holdings:
    """The open leases of one owner, oldest first.

    They are found through a context variable. A context can be copied to another thread or
    greenlet, so they count only for their owner.
    """

    __slots__ = ("greatest_key", "is_open", "leases", "owner_id", "request")

    def __init__(self, owner_id: int) -> None:
        self.owner_id = owner_id  # the id is not reused, as each lease keeps its owner alive
        self.leases: dict[Lease, None] = {}  # a lease takes itself out
        self.greatest_key = ""  # of every lease that it has ever had
        self.request: Request | None = None  # that its leases are for, if an adapter has said
        self.is_open = False  # whether new leases still join it once it is empty

    def add(self, lease: Lease) -> None:
        # The lease comes first, as a hold in a hook or signal handler clears empty holdings away.
        self.leases[lease] = None
        if self not in _holdings.get():
            _holdings.set((*_in_use(), self))


# Outermost first. There is more than one only around a generator or a `Turn`.
_holdings: ContextVar[tuple[Holdings, ...]] = ContextVar("userlock.holdings", default=())


def holdings_of(owner: object) -> list[Holdings]:
    """The caller's. Its next leases go to the last."""
    return [each for each in _in_use() if each.owner_id == id(owner)] or [Holdings(id(owner))]


def _in_use() -> list[Holdings]:
    # An empty one is not used again: the next request may run in a copy of this context.
    return [
        each
        for each in _holdings.get()
        if (each.leases or each.is_open) and each.owner_id != NOBODY
    ]


def owned(namespace: str | None = None) -> list[Lease]:
    """The caller's open leases, outermost first. A namespace is one prefix at one address."""
    owner_id = id(caller())
    return [
        lease
        for holdings in _holdings.get()
        if holdings.owner_id == owner_id
        for lease in holdings.leases.copy()
        if lease._is_open
        and namespace in (None, lease._namespace)
        and (lease._acquisition is None or _has_entered_here(lease._acquisition))
    ]


def requests_of_caller() -> list[Request]:
    """The requests that the caller is serving, outermost first."""
    if not (found := _holdings.get()):
        return []
    owner_id = id(caller())
    return [h.request for h in found if h.request and h.is_open and h.owner_id == owner_id]


def new_request_of_caller() -> Request | None:
    """The innermost of them that has come from outside, and not from the caller's own code."""
    return next(reversed([each for each in requests_of_caller() if each.is_new]), None)


def mode_of_outer_hold(manager: LockManager) -> Mode | None:
    """The mode of the caller's newest hold through this `UserLock`, if it has one.

    A guest's does not count: a visitor chooses its cookie, and so could choose the mode of a real
    user's hold. This does not use `owned`, as the caller may have thousands of leases.
    """
    owner_id = id(caller())
    for holdings in reversed(_holdings.get()):
        while holdings.leases and holdings.owner_id == owner_id:
            with suppress(RuntimeError):  # another thread has just released one, so look again
                for lease in reversed(holdings.leases):
                    found = lease._acquisition
                    is_ours = found and lease._manager is manager and _has_entered_here(found)
                    if found and is_ours and not isinstance(found.user, Guest):
                        return found.mode
                break
    return None


def _has_entered_here(acquisition: Acquisition) -> bool:
    return acquisition.entered_at is not None and not acquisition.is_inherited


class PortableHoldings:
    """The leases of work that may be suspended and resumed elsewhere, such as a generator."""

    __slots__ = ("_own",)

    def __init__(self, request: Request | None = None) -> None:
        self._own = Holdings(NOBODY)
        self._own.request = request
        self._own.is_open = True

    def resume(self) -> None:
        """The caller owns them from now on, and any lease that it takes joins them."""
        _adopt(self._own, caller())
        _holdings.set((*self._others(), self._own))

    def suspend(self) -> None:
        """Nobody owns them from now on, in a copy of this context either. Safe to repeat."""
        self._own.owner_id = NOBODY
        _holdings.set(tuple(self._others()))

    def run(self, function: Callable[..., Y], *arguments: object) -> Y:
        """Call a function as their owner."""
        try:
            self.resume()
            return function(*arguments)
        finally:
            self.suspend()

    def end(self) -> None:
        """Once they are empty, the caller's new leases no longer join them."""
        self._own.is_open, self._own.request = False, None

    def __del__(self) -> None:
        """Nothing can resume them now, so the context must not keep them for the next request."""
        if hasattr(self, "_own"):
            self.end()

    def _others(self) -> list[Holdings]:
        return [each for each in _in_use() if each is not self._own]


def with_holdings(
    make: Callable[[], Generator[Y, S, R]], holdings: PortableHoldings
) -> Generator[Y, S, R]:
    """Make a generator's leases its own: whoever resumes it owns them until it yields."""

    def drive() -> Generator[Y, S, R]:
        generator = make()
        resume: Callable[[Any], Y] = generator.send
        value: object = None
        with closing(generator):
            while True:
                try:
                    if was_dropped():
                        item = call_in_finalizer(holdings.run, resume, value)
                    else:
                        item = holdings.run(resume, value)
                except StopIteration as stop:
                    result: R = stop.value
                    return result
                try:
                    resume, value = generator.send, (yield item)
                except BaseException as error:
                    resume, value = generator.throw, error

    driver = drive()
    was_dropped = watch_for_drop(driver)
    return driver


def _adopt(holdings: Holdings, owner: object) -> None:
    leases = holdings.leases.copy()
    for lease in leases:
        acquisition = lease._acquisition
        if lease._owner is not owner and acquisition and acquisition.leases - leases.keys():
            message = (
                f"this generator shares its hold on {acquisition.request.key!r} with another "
                "hold, so only the thread or greenlet that started it may resume it"
            )
            raise_if_enforcing(acquisition.mode, acquisition.error(LockUsageError, message))
    for lease in leases:
        lease._owner = owner
    holdings.owner_id = id(owner)
