"""What `inspect` and a `LockBusy` say about a user's holders and waiters."""

from dataclasses import dataclass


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


# A pickled LockBusy names this module, and in a rolling deploy the first release must load it.
Contender.__module__ = "userlock._stores.base"
