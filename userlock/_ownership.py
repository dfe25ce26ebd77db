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


def isolated(make: Callable[[], Generator[Y, S, R]]) -> Generator[Y, S, R]:
    """Make a generator's leases its own: whoever resumes it owns them until it yields."""
    generator = make()
    own: tuple[Lease, ...] = ()
    resume: Any = generator.send
    value: object = None
    with closing(generator):
        while True:
            outer = _leases.get()
            try:
                _adopt(own)
                _leases.set(outer + own)
                item = resume(value)
            except StopIteration as stop:
                result: R = stop.value
                return result
            finally:
                own = tuple([lease for lease in _leases.get() if lease not in outer])
                _leases.set(outer)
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
