"""The errors for a busy user, which say who was in the way."""

from collections.abc import Sequence

from .._contender import Contender
from .._errors import LockBusy, LockTimeout, QueueFull, WouldDeadlock
from .._scope import Scope
from .acquisition import Acquisition

MOST_NAMED = 3

_MESSAGES = {
    LockTimeout: "{key!r} was still busy after {waited:.3f} s{held_by}; try again later",
    QueueFull: "{key!r} is busy and its queue is full (max_waiters={cap}){held_by}; "
    "try again later",
    WouldDeadlock: "{key!r} is busy, and waiting while holding a key that sorts after it could "
    "deadlock{held_by}; take both users at once with hold_all() or also=",
}


def busy_error(
    kind: type[LockBusy], acquisition: Acquisition, holders: Sequence[Contender], waited: float
) -> LockBusy:
    request = acquisition.request
    holders = in_the_way(request.scope, holders)
    names = [_name(holder) for holder in holders[:MOST_NAMED]]
    names += [f"{len(holders) - MOST_NAMED} more"] * (len(holders) > MOST_NAMED)
    held_by = f", held by {' and '.join(names)}" if names else ""
    message = _MESSAGES[kind].format(
        key=request.key, waited=waited, cap=request.max_waiters, held_by=held_by
    )
    error = acquisition.error(kind, message, waited)
    error.holders = tuple(holders)
    return error


def grace_error(acquisition: Acquisition, holders: Sequence[Contender], waited: float) -> LockBusy:
    """For a request whose own time limit, such as a call's deadline, ends during a grace."""
    error = busy_error(LockTimeout, acquisition, holders, waited)
    error.args = (f"{error}, as a Redis server is new and grants no lock yet",)
    return error


def in_the_way(scope: Scope, holders: Sequence[Contender]) -> Sequence[Contender]:
    """If none conflicts, the request stood behind a waiter that these holders keep out."""
    conflicting = [h for h in holders if scope.conflicts_with(Scope(h.resources, h.shared))]
    return conflicting or holders


def _name(holder: Contender) -> str:
    if holder.foreign:
        return "another service"
    return f"{holder.label!r} (pid {holder.pid} on {holder.host!r}) for {holder.age:.3f} s"
