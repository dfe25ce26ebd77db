"""What `on_event` listeners are told."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from ._errors import LockUsageError
from ._options import check_callable
from ._user import User


class EventKind(StrEnum):
    """What an `Event` reports. A member equals its name in lower case."""

    ACQUIRED = "acquired"
    """A hold is about to run under its lock."""
    RELEASED = "released"
    """A hold has ended that began with ACQUIRED, FAILED_OPEN or OVERLAPPED."""
    BUSY = "busy"
    """A request was refused because its user is busy. The cause is its `LockBusy`."""
    LOST = "lost"
    """A lease ended before its hold did. The cause is a `LockLost`."""
    UNAVAILABLE = "unavailable"
    """A request was refused because Redis is down. The cause is its `LockUnavailable`."""
    FAILED_OPEN = "failed_open"
    """A hold is about to run without its lock, as Redis is down. The cause is Redis's error."""
    ANONYMOUS = "anonymous"
    """A request takes no lock because it has no user."""
    READ_ONLY = "read_only"
    """A request takes no lock because its handler is read-only."""
    OVERLAPPED = "overlapped"
    """A hold is about to run beside a holder, in the mode OBSERVE.

    The cause is the `LockBusy` that it would have met.
    """
    SKIPPED = "skipped"
    """A hold is about to run without its lock, in the mode OFF, or in OBSERVE during a grace."""
    CONFLICTED = "conflicted"
    """A commit went through that ENFORCE would have refused. It is reported when the hold ends."""
    COMMIT_REFUSED = "commit_refused"
    """A commit was refused and rolled back. It is reported when the hold ends."""
    UNLOCKED_WRITE = "unlocked_write"
    """A request has written to the database without a lock that it should have had."""
    REPLAYED = "replayed"
    """A repeated request gets the first one's answer, and its handler does not run."""
    ANSWER_LOST = "answer_lost"
    """A repeated request gets `AnswerLost`, or runs `recover`, as the first left no answer."""
    KEY_REUSED = "key_reused"
    """A request gets `KeyReused`, as its key was used for a different request."""
    ANSWER_NOT_STORED = "answer_not_stored"
    """A handler has returned, and its answer could not be stored for a repeat."""
    RECLAIMED = "reclaimed"
    """A holder has got its lock back from a primary that had restarted or been promoted."""
    BREAKER_OPENED = "breaker_opened"
    """A server keeps failing, so requests stop waiting for it. The cause is Redis's error."""
    BREAKER_CLOSED = "breaker_closed"
    """A server whose breaker was open answers again, or the lock has been closed."""


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a request or a server, as `on_event` listeners get it."""

    kind: EventKind
    """What happened."""
    user: User | None = None
    """Whose request it was. It is None if anonymous or read-only, and for a breaker's event."""
    label: str = ""
    """The request's label, which by default is its handler's name. A breaker's names its server."""
    waited: float = 0.0
    """The seconds that the request waited for its lock."""
    held: float = 0.0
    """The seconds that the hold had run when it ended or lost its lock."""
    cause: BaseException | None = None
    """The error behind the event, if there is one."""
    blocked_by: str | None = None
    """The label of the holder that was in the request's way, or None if nobody was."""


Listener: TypeAlias = Callable[[Event], object]


def check_listeners(given: Listener | Iterable[Listener] | None) -> tuple[Listener, ...]:
    if given is None:
        return ()
    is_many = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
    listeners: tuple[Listener, ...] = tuple(given) if is_many else (given,)  # type: ignore[arg-type,assignment]
    for listener in listeners:
        check_callable("on_event", listener)
        if isinstance(listener, type):
            raise LockUsageError(
                f"on_event takes a listener, as in {listener.__name__}(), not a class"
            )
    return listeners
