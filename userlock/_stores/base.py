"""What the lock asks of a store, and the records that pass between them."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .._runtime.bell import Bell, bell_for_caller
from .._runtime.process import PerProcess, Process, this_process
from .._scope import Scope

PLACE = 2.0
"""Seconds that a place in the queue, or the reservation it becomes, outlives its last request."""
KEEP_ALIVE = 0.5
"""The longest that a waiter stays silent."""
POLL = 0.05
"""The pace of re-checks when no wake-up can be expected."""

waiting: PerProcess[dict[str, "Request"]] = PerProcess(dict)
"""This process's waiting requests by token, for a store that learns whose turn it is."""
hostname = PerProcess(socket.gethostname)


def wake_all() -> None:
    for request in waiting.get().copy().values():
        request.wake()


class Request:
    """One try for one key, from its first command to its release."""

    __slots__ = (
        "_bell", "_is_woken", "claim", "fence", "good_for", "in_doubt", "key", "label", "lease",
        "max_waiters", "offer", "parts", "place", "process", "scope", "shard", "standing", "ticket",
        "token",
    )  # fmt: skip

    def __init__(
        self,
        key: str,
        scope: Scope,
        label: str,
        lease: float,
        max_waiters: int,
        process: Process | None = None,
    ) -> None:
        self.key = key
        self.scope = scope
        self.label = label
        self.lease = lease
        self.max_waiters = max_waiters
        self.process = process = process or this_process()
        # Chosen before anything is sent, so that a resent command knows its own earlier write.
        self.token = f"{process.name}-{next(process.serials)}"
        self._bell: Bell | None = None  # most requests never sleep
        self._is_woken = False

        # The store keeps these, and errs towards "something is there" if it is interrupted.
        self.ticket = 0  # its rank in the queue, kept for a rejoin
        self.fence = 0
        self.standing = False  # it may hold the lock or a place
        self.in_doubt = False  # an acquire went unanswered, and may yet run
        self.place: tuple[float, int] | None = None  # when last kept: by our clock, and server µs
        self.offer: tuple[int, int] | None = None  # a wake-up's fence, and its end in server ms
        self.claim: tuple[float, Callable[[], bool]] | None = None  # when sent; has it succeeded?
        self.good_for = lease  # the longest that one grant or renewal may be counted on
        self.shard = ""  # requests with different shards can fail apart from each other
        self.parts: Any = None  # whatever else the store has worked out for it

    @property
    def needs_release(self) -> bool:
        return self.standing or self.in_doubt

    def wake(self) -> None:
        self._is_woken = True
        if self._bell is not None:
            self._bell.ring()

    def sleep(self, seconds: float) -> None:
        """Until it is woken, which may have happened already."""
        if self._bell is None:
            self._bell = bell_for_caller()
            if self._is_woken:
                return
        self._bell.wait(seconds)

    def describe(self, age: float, time_left: float | None = None) -> "Contender":
        about = (self.token, self.label, hostname.get(), self.process.pid)
        return Contender(*about, age, time_left, self.scope.resources, self.scope.shared)


@dataclass(frozen=True, slots=True)
class Contender:
    """A holder or a waiter. Of another service's holder, only `time_left` may be known."""

    id: str
    label: str
    host: str | None
    pid: int | None
    age: float | None
    time_left: float | None = None  # of a holder's lease, if it is not renewed
    resources: frozenset[str] | None = None
    shared: bool = False
    foreign: bool = False


@dataclass(frozen=True, slots=True)
class Inspection:
    """A user's holders in the order granted, and waiters in the order they will be served."""

    holders: list[Contender]
    waiters: list[Contender]


class Busy(NamedTuple):
    """The answer to an acquire that was not granted."""

    held_elsewhere: bool
    recheck: float  # ask again within this many seconds, woken or not
    will_wake: bool = True
    queue_full: bool = False
    holders: Sequence[Contender] = ()  # given to one that does not stay in the queue


OnBreaker = Callable[[str, BaseException | None], None]
"""Told a server's description, and why its breaker has opened, or None when it has closed."""


class StoreError(Exception):
    """The store could not answer for now. The client's own error is the `__cause__`."""


class StoreDown(StoreError):
    """An outage, and the only failure that may fail open."""

    saw_holder = False  # the user was last seen held by another process


class Unconfirmed(StoreDown):
    """The primary granted the lock, but its replicas did not confirm that."""


class Store(Protocol):
    """Every step is atomic, and safe to repeat."""

    def acquire(self, request: Request, queue: bool) -> Busy | None:
        """Grant a full lease and return None, or else keep (`queue`) or give up a place.

        Raises `StoreError`, or `LockUsageError` when the set-up is at fault.
        """

    def claim(self, request: Request) -> float | None:
        """Take up `request.offer` without waiting for the answer, if that is safe.

        Returns the seconds from before this call for which the lock is certain.
        """

    def renew(self, leases: Sequence[tuple[Request, float]]) -> list[bool | None]:
        """Extend each grant to so many seconds from now. False: it is gone. None: no answer."""

    def release(self, requests: Sequence[Request]) -> list[bool | None]:
        """Give up each lock or place. False: its grant was not there. None: no answer."""

    def inspect(self, key: str) -> Inspection: ...

    def evict(self, key: str, holder_id: str) -> bool:
        """Free one holder without its knowledge, and say whether it was there."""

    def primaries(self) -> Sequence[Any]:
        """The Redis servers that have locks now."""

    def twin(self) -> "Store":
        """The same locks through connections of its own."""

    def close(self) -> None:
        """End background work and connections. Later calls still work, and leave none open."""


def margin(seconds: float) -> float:
    """How much sooner than the store a holder gives up: for clock drift, and Redis's whole ms."""
    return seconds * 0.01 + 0.001 if seconds > 0.005 else seconds / 4
