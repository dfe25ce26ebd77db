"""Which leases the running thread or greenlet owns."""

from collections.abc import Callable, Generator, Hashable
from contextlib import closing
from contextvars import ContextVar
from typing import Any, TypeVar

from ._errors import LockUsageError
from ._lease import Lease
from ._runtime import native

Y = TypeVar("Y")
S = TypeVar("S")
R = TypeVar("R")

# A context can be copied to another thread or greenlet, so each lease also names its owner.
_leases: ContextVar[tuple[Lease, ...]] = ContextVar("userlock.leases", default=())
_thread_state = native.new_thread_local()


def caller() -> object:
    """An object that stands for the running greenlet or thread. A thread's id could be reused."""
    greenlet = native.current_greenlet()
    if greenlet is not None and greenlet.parent is not None:
        return greenlet
    return _thread_state.__dict__


def owned(namespace: Hashable) -> list[Lease]:
    """The caller's open leases under one prefix and address, outermost first."""
    leases = _leases.get()
    if not leases:
        return []
    owner = caller()
    return [
        lease
        for lease in leases
        if lease._open
        and lease._owner is owner
        and lease._namespace == namespace
        and not (lease._hold and lease._hold.inherited)
    ]


def update(*new: Lease) -> None:
    """Add leases to the caller's, and drop those that have ended."""
    _leases.set((*[lease for lease in _leases.get() if lease._open], *new))


class Custody:
    """The leases of work that is put down and taken up again, such as a generator."""

    __slots__ = ("_outer", "_own")

    def __init__(self) -> None:
        self._own: tuple[Lease, ...] = ()
        self._outer: tuple[Lease, ...] | None = None  # the caller's own, while it has ours too

    def resume(self) -> None:
        """The caller owns them from now on, and any lease that it takes joins them."""
        _adopt(self._own)
        self._outer = outer = _leases.get()
        _leases.set(outer + self._own)

    def suspend(self) -> None:
        """The caller is a stranger to them again. Safe to repeat."""
        if (outer := self._outer) is not None:
            leases = _leases.get()
            self._own = tuple([lease for lease in leases if lease not in outer])
            _leases.set(tuple([lease for lease in leases if lease in outer]))
            self._outer = None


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


def _adopt(leases: tuple[Lease, ...]) -> None:
    owner = caller()
    for lease in leases:
        if lease._open and lease._owner is not owner:
            if (hold := lease._hold) and not hold.levels <= set(leases):
                raise hold.error(
                    LockUsageError,
                    f"this generator shares its hold on {hold.request.key!r} with another block, "
                    "so only the thread or greenlet that started it may resume it",
                )
            lease._owner = owner
