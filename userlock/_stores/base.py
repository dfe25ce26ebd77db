"""What the lock asks of a store, and the values that pass between them."""

import socket
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, final, runtime_checkable

from .._contender import Contender, Inspection
from .._errors import LockUsageError
from .._runtime.process import PerProcess
from .._scope import Scope

PLACE_TTL = 2.25
"""Seconds that a place in the queue, or the reservation it becomes, lasts unless it is kept.

A longer one needs fewer keep-alives, but dead waiters may delay the others by only 2.5 s.
"""
KEEP_ALIVE = 0.5
"""The longest that a waiter goes without an acquire, unless the store keeps its place for it."""
POLL = 0.05
"""The time between a waiter's acquires when no wake-up can be expected."""
MAX_HOLDERS = 128
"""Of one user at a time. Each command reads them all, so any more must queue."""

hostname = PerProcess(socket.gethostname)


class StoreError(Exception):
    """The store could not answer for now. The client's own error is the `__cause__`."""


class StoreDown(StoreError):
    """An outage, and the only failure that may fail open."""


class Unconfirmed(StoreDown):
    """The primary granted the lock, but its replicas did not confirm that."""


class Request(NamedTuple):
    """What one acquisition asks for. It is the same in every command, up to the release."""

    key: str
    token: str  # chosen before anything is sent, so that a resent command finds its own write
    scope: Scope
    label: str
    lease: float
    max_waiters: int
    pid: int
    waits_for_grace: bool = True  # it queues during a grace, also if it would not wait otherwise

    def describe(self, age: float, time_left: float | None = None) -> Contender:
        about = (self.token, self.label, hostname.get(), self.pid)
        return Contender(*about, age, time_left, self.scope.resources, self.scope.shared)


class Place(NamedTuple):
    """When a waiter's place in the queue was last kept."""

    kept_at: float  # by our clock, before the command was sent
    server_us: int  # by the server's, when it ran


class Offer(NamedTuple):
    """What a wake-up says: the lock is reserved for this waiter."""

    fence: int
    ends_ms: int  # by the server's clock


class Grace(NamedTuple):
    """The time in which a new primary grants no lock, by our clock."""

    began_at: float
    ends_at: float  # no earlier than by the server's own clock


class Claim(Protocol):
    """A command that turns a reservation into a full lease. It was sent, and not waited for."""

    def is_confirmed(self) -> bool:
        """Whether the store has said yes by now. It does not block, and any thread may ask."""


# The three answers to an acquire. `in_doubt` says that a copy of the command went unanswered, and
# may have run or may yet. `server` tells apart the servers that can fail independently.


@final
class Granted(NamedTuple):
    fence: int  # 0 if the store has none
    seconds: float  # that may be counted on, from before the store was asked
    server: str = ""
    in_doubt: bool = False
    ticket: int = 0
    claim: Claim | None = None  # until the claim is confirmed, `seconds` are the reservation's
    primary: str = ""  # names the primary that granted it, if the store can tell a new primary


@final
class Busy(NamedTuple):
    is_queued: bool  # the store keeps something of this request, until it is released
    recheck: float  # ask again within this many seconds, woken or not
    held_elsewhere: bool = False  # by a holder that this process's own table does not have
    will_wake: bool = True
    queue_full: bool = False
    holders: Sequence[Contender] = ()  # given when it joins the queue or leaves it
    server: str = ""
    in_doubt: bool = False
    ticket: int = 0  # its rank in the queue, with which it rejoins if its place expires
    place: Place | None = None
    primary: str = ""
    grace: Grace | None = None  # if that is what keeps the request out


@final
class Failed(NamedTuple):
    error: StoreError | LockUsageError  # the latter when the set-up is at fault
    server: str = ""
    in_doubt: bool = False
    held_elsewhere: bool = False  # as the store last saw it


Answer: TypeAlias = Granted | Busy | Failed


class Renewal(NamedTuple):
    request: Request
    fence: int
    seconds: float
    primary: str = ""  # that granted the lock, or from which it was last reclaimed


class Reclaimed(NamedTuple):
    primary: str  # that has the lock now
    is_in_grace: bool  # if not, the lock was there all along, as after its slot has moved


class Release(NamedTuple):
    request: Request
    fence: int = 0
    in_doubt: bool = False  # an acquire may still arrive, so a tombstone must stop it


OnBreaker = Callable[[str, BaseException | None], None]
"""Told a server's description, and why its breaker has opened, or None when it has closed."""


class Store(Protocol):
    """Every step is atomic and safe to repeat, and any thread or greenlet may take it."""

    longest_grant: float
    """The most that one grant or renewal may be counted on, whatever the lease."""

    def acquire(self, request: Request, queue: bool, previous: Granted | Busy | None) -> Answer:
        """Grant a full lease, or else keep (`queue`) or give up a place in the queue.

        `previous` is the last answer that the store gave to this request.
        """

    def claim(self, request: Request, queued: Busy, offer: Offer) -> Granted | None:
        """Take up an offer without waiting for the answer, or return None if that is not safe."""

    def renew(self, renewals: Sequence[Renewal]) -> list[bool | None]:
        """Extend each grant to so many seconds from now. False: it is gone. None: no answer.

        It is None also if a new primary lacks the grant, and may yet give it back.
        """

    def release(self, releases: Sequence[Release]) -> list[bool | None]:
        """Give up each lock or place. False: its grant was not there. None: no answer."""

    def inspect(self, key: str) -> Inspection:
        """Raises `StoreError` or `LockUsageError`, as do the next two."""

    def evict(self, key: str, holder_id: str) -> bool:
        """Free one holder without its knowledge, and say whether it was there."""

    def primaries(self) -> Sequence[Any]:
        """The Redis servers that have locks now."""

    def close(self) -> None:
        """End background work and connections. Later calls still work, and leave none open."""


@runtime_checkable
class Reclaiming(Protocol):
    """A store whose grants name their primary, and which a holder can follow to a new primary."""

    def watch(self, keys: Sequence[str]) -> list[str]:
        """The name of the primary that each key has now, or "" if that could not be found out."""

    def reclaim(self, renewals: Sequence[Renewal]) -> list[Reclaimed | Literal[False] | None]:
        """Get each grant back with its fence, for so many seconds. False and None are `renew`'s."""


def needs_release(answer: Granted | Busy | None) -> bool:
    """Whether the store kept a lock or a place when it gave this answer."""
    return answer is not None and (isinstance(answer, Granted) or answer.is_queued)


def margin(seconds: float) -> float:
    """How much sooner than the store a holder gives up: for clock drift, and Redis's whole ms."""
    return seconds * 0.01 + 0.001 if seconds > 0.005 else seconds / 4
