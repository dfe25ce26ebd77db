"""What `on_event` listeners are told, and how it reaches them."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import TypeAlias

from ._errors import LockUsageError
from ._log import log_sparingly
from ._options import check_callable
from ._runtime.blocking import may_block
from ._runtime.worker import Worker, wait_until
from ._user import User

BACKLOG = 100_000  # reports; behind a listener that is stuck, the oldest are dropped
EXIT_PATIENCE = 1.0


class EventKind(StrEnum):
    ACQUIRED = "acquired"
    RELEASED = "released"
    BUSY = "busy"
    LOST = "lost"
    UNAVAILABLE = "unavailable"
    FAILED_OPEN = "failed_open"
    ANONYMOUS = "anonymous"
    READ_ONLY = "read_only"
    BREAKER_OPENED = "breaker_opened"
    BREAKER_CLOSED = "breaker_closed"


@dataclass(frozen=True, slots=True)
class Event:
    """`waited` and `held` are seconds. A breaker's `label` names its server."""

    kind: EventKind
    user: User | None = None
    label: str = ""
    waited: float = 0.0
    held: float = 0.0
    cause: BaseException | None = None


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


class Reporter:
    """Listeners and log handlers may be slow, so a thread that has other work never runs them."""

    def __init__(self, listeners: tuple[Listener, ...]) -> None:
        self.listeners = listeners
        self._backlog: deque[Callable[[], None]] = deque(maxlen=BACKLOG)
        self._worker = Worker(self._work_off, on_process_exit=self._drain)

    def emit(self, event: Event) -> None:
        if may_block():
            self._deliver(event)
        elif self.listeners:
            self.later(partial(self._deliver, event))

    def later(self, report: Callable[[], None]) -> None:
        self._backlog.append(report)
        self._worker.wake()

    def note_breaker(self, server: str, cause: BaseException | None) -> None:
        kind = EventKind.BREAKER_CLOSED if cause is None else EventKind.BREAKER_OPENED
        self.emit(Event(kind, label=server, cause=cause))

    def close(self, patience: float) -> None:
        self._worker.stop(patience)

    def _deliver(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except BaseException as error:
                if may_block() and not isinstance(error, Exception):
                    raise  # it may be the request's own interruption
                log_sparingly("an on_event listener raised", exc_info=True)

    def _work_off(self) -> None:
        while self._backlog:
            self._backlog.popleft()()

    def _drain(self) -> None:
        wait_until(lambda: not self._backlog, EXIT_PATIENCE)
