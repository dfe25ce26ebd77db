"""Which leases the running thread or greenlet owns."""

from collections.abc import Callable, Generator
from contextlib import closing
from contextvars import ContextVar
from typing import Any, TypeVar

from ._errors import LockUsageError
from ._lease import Lease
from ._runtime.native import caller

Y = TypeVar("Y")
S = TypeVar("S")
R = TypeVar("R")


class Holdings:
    """Open leases of one owner, oldest first. A context can be copied to another thread or
    greenlet, so they count only for their owner.
    """

    __slots__ = ("greatest_key", "is_in_custody", "leases", "outer", "owner_id")

    def __init__(self, owner_id: int, outer: "Holdings | None") -> None:
        self.owner_id = owner_id  # no other has it meanwhile, as each lease keeps its owner alive
        while outer is not None and not outer.leases:
            outer = outer.outer
        self.outer: Holdings | None = outer
        self.leases: dict[Lease, None] = {}  # a lease takes itself out
        self.greatest_key = ""  # of all that it ever had
        self.is_in_custody = False

    def with_outer(self) -> "list[Holdings]":
        """This and the outer ones that count for the caller, outermost first."""
        owner_id, found = id(caller()), []
        holdings: Holdings | None = self
        while holdings is not None:
            if holdings.owner_id == owner_id:
                found.append(holdings)
            holdings = holdings.outer
        return found[::-1]


_holdings: ContextVar[Holdings | None] = ContextVar("userlock.holdings", default=None)


def holdings_of(owner: object) -> Holdings:
    """Where the caller's next leases go."""
    holdings = _holdings.get()
    # An empty one is not used again: the next request may run in a copy of this context.
    is_in_use = holdings is not None and (holdings.leases or holdings.is_in_custody)
    if holdings is None or not is_in_use or holdings.owner_id != id(owner):
        holdings = Holdings(id(owner), holdings)
        _holdings.set(holdings)
    return holdings


def owned(namespace: str) -> list[Lease]:
    """The caller's open leases under one prefix and address, outermost first."""
    innermost = _holdings.get()
    return [
        lease
        for holdings in (innermost.with_outer() if innermost else ())
        for lease in holdings.leases.copy()
        if lease._open
        and lease._namespace == namespace
        and not (lease._hold and lease._hold.inherited)
    ]


class Custody:
    """The leases of work that is put down and taken up again, such as a generator."""

    __slots__ = ("_before", "_is_resumed", "_own")

    def __init__(self) -> None:
        self._own = Holdings(0, None)
        self._own.is_in_custody = True
        self._before: Holdings | None = None
        self._is_resumed = False

    def resume(self) -> None:
        """The caller owns them from now on, and any lease that it takes joins them."""
        own, before, owner = self._own, _holdings.get(), caller()
        if own.owner_id != id(owner):
            _adopt(own, owner)
        if before is not own:
            own.outer = Holdings(0, before).outer
            self._before, self._is_resumed = before, True
            _holdings.set(own)

    def suspend(self) -> None:
        """The caller is a stranger to them again. Safe to repeat."""
        if self._is_resumed:
            if _holdings.get() is self._own:
                _holdings.set(self._before)
            else:  # other work was taken up since, and has not been put down
                _unlink(self._own)
            self._before, self._is_resumed, self._own.outer = None, False, None

    def end(self) -> None:
        """No later lease joins them."""
        self._own.is_in_custody = False


def isolated(make: Callable[[], Generator[Y, S, R]], custody: Custody) -> Generator[Y, S, R]:
    """Make a generator's leases its own: whoever resumes it owns them until it yields."""
    generator = make()
    resume: Any = generator.send
    value: object = None
    with closing(generator):
        while True:
            try:
                custody.resume()
                item = resume(value)
            except StopIteration as stop:
                result: R = stop.value
                return result
            finally:
                custody.suspend()
            try:
                resume, value = generator.send, (yield item)
            except BaseException as error:
                resume, value = generator.throw, error


def _unlink(holdings: Holdings) -> None:
    inner = _holdings.get()
    while inner is not None:
        if inner.outer is holdings:
            inner.outer = holdings.outer
        inner = inner.outer


def _adopt(holdings: Holdings, owner: object) -> None:
    leases = holdings.leases.copy()
    for lease in leases:
        if (hold := lease._hold) and not hold.levels <= leases.keys():
            raise hold.error(
                LockUsageError,
                f"this generator shares its hold on {hold.request.key!r} with another block, "
                "so only the thread or greenlet that started it may resume it",
            )
    for lease in leases:
        lease._owner = owner
    holdings.owner_id = id(owner)
