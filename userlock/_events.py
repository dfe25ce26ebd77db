"""What `on_event` listeners are told."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from ._errors import LockUsageError
from ._options import check_callable
from ._user import User


class EventKind(StrEnum):
    ACQUIRED = "acquired"
    RELEASED = "released"
    BUSY = "busy"
    LOST = "lost"
    UNAVAILABLE = "unavailable"
    FAILED_OPEN = "failed_open"
    ANONYMOUS = "anonymous"
    READ_ONLY = "read_only"
    OVERLAPPED = "overlapped"
    SKIPPED = "skipped"
    CONFLICTED = "conflicted"
    REPLAYED = "replayed"
    BREAKER_OPENED = "breaker_opened"
    BREAKER_CLOSED = "breaker_closed"


@dataclass(frozen=True, slots=True)
class Event:
    """`waited` and `held` are seconds. A breaker's `label` names its server.

    `blocked_by` is the label of the holder that was in the request's way, if one was.
    """

    kind: EventKind
    user: User | None = None
    label: str = ""
    waited: float = 0.0
    held: float = 0.0
    cause: BaseException | None = None
    blocked_by: str | None = None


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
