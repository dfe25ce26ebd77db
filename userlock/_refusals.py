"""The error for a busy user, which says who was in the way."""

from collections.abc import Sequence
from time import monotonic

from ._errors import LockBusy
from ._hold import Hold
from ._local import table
from ._scope import Scope
from ._stores.base import Contender

MOST_NAMED = 3


def busy_error(
    kind: type[LockBusy],
    hold: Hold,
    holders: Sequence[Contender],
    waited: float,
    what: str,
    advice: str,
) -> LockBusy:
    """Without `holders` from the store, what stood in the way was a block of this process."""
    if not holders:
        running = table.get().running(hold.name)
        holders = [each.request.describe(monotonic() - each.began_at) for each in running]
    scope = hold.request.scope
    conflicting = [
        each for each in holders if scope.conflicts_with(Scope(each.resources, each.shared))
    ]
    holders = conflicting or holders  # else it stood behind a waiter that these keep out
    names = [_name(holder) for holder in holders[:MOST_NAMED]]
    names += [f"{len(holders) - MOST_NAMED} more"] * (len(holders) > MOST_NAMED)
    held_by = f", held by {' and '.join(names)}" if names else ""
    error = hold.error(kind, f"{hold.request.key!r} {what}{held_by}; {advice}", waited)
    error.holders = tuple(holders)
    return error


def _name(holder: Contender) -> str:
    if holder.foreign:
        return "another service"
    return f"{holder.label!r} (pid {holder.pid} on {holder.host!r}) for {holder.age:.3f} s"
