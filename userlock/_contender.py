"""What `inspect` and a `LockBusy` say about a user's holders and waiters."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Contender:
    """A holder or a waiter. Of another service's holder, only `time_left` may be known."""

    id: str
    """Tells this request apart from the user's others."""
    label: str
    """Its label. Another service's is "foreign", and one that can't be read is "unknown"."""
    host: str | None
    """The name of the machine that it runs on, if that is known."""
    pid: int | None
    """The id of its process on that machine, if that is known."""
    age: float | None
    """The seconds for which it has held or waited, if that is known."""
    time_left: float | None = None
    """The seconds until a holder's lease ends, unless it is renewed."""
    resources: frozenset[str] | None = None
    """The parts of the user that it locks, or None for the whole user."""
    shared: bool = False
    """Whether other shared holds may run beside it."""
    foreign: bool = False
    """Whether it is another service's lock on the same key, and not userlock's."""


@dataclass(frozen=True, slots=True)
class Inspection:
    """Who holds a user and who waits, as `UserLock.inspect` gives it."""

    holders: list[Contender]
    """The holders, in the order in which they got the lock."""
    waiters: list[Contender]
    """The waiters, in the order in which they will be served."""
    grace: float = 0.0
    """The seconds for which a new primary, or a `Quorum`'s quarantine, still grants no lock."""
