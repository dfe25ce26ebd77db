"""Tells the listeners and the log what happened."""

import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .._events import Event, EventKind, Listener
from .._log import log, log_sparingly
from .._runtime.application import call_in_application
from .._runtime.blocking import may_block
from .._runtime.clock import now
from .._runtime.native import current_frames
from .._runtime.worker import Worker, wait_until
from .acquisition import Acquisition, Loss
from .states import RUNNING

T = TypeVar("T")

BACKLOG = 100_000  # reports; behind a listener that is stuck, the oldest are dropped
EXIT_PATIENCE = 1.0


class Reporter:
    """Listeners and log handlers may be slow, so a thread that has other work never runs them."""

    def __init__(self, listeners: tuple[Listener, ...]) -> None:
        self.listeners = listeners
        self._backlog: deque[Callable[[], None]] = deque(maxlen=BACKLOG)
        self._is_working = False
        self._worker = Worker(self._work_off, on_process_exit=self._drain)

    def emit(self, event: Event) -> None:
        if may_block():
            self._deliver(event)
        elif self.listeners:
            self.later(self._deliver, event)

    def later(self, report: Callable[[T], None], subject: T) -> None:
        """Run `report(subject)` on the reporter's thread, after all that it was given before."""
        self._backlog.append(partial(report, subject))
        self._worker.wake()

    def report_breaker(self, server: str, cause: BaseException | None) -> None:
        kind = EventKind.BREAKER_CLOSED if cause is None else EventKind.BREAKER_OPENED
        event = Event(kind, label=server, cause=cause)
        # The previous closing may still be on its way, and listeners must hear of that first.
        if self._backlog or self._is_working:
            self.later(self._deliver, event)
        else:
            self.emit(event)

    def report_start(self, acquisition: Acquisition) -> None:
        kind, cause = EventKind.ACQUIRED, acquisition.overlap or acquisition.outage
        if acquisition.overlap is not None:
            kind = EventKind.OVERLAPPED
        elif acquisition.is_skipped:
            kind = EventKind.SKIPPED
        elif acquisition.outage is not None:
            kind = EventKind.FAILED_OPEN
        if kind is not EventKind.SKIPPED:
            acquisition.unreported[EventKind.RELEASED] = 1
        about = (acquisition.user, acquisition.options.label, acquisition.waited, 0.0)
        self.emit(Event(kind, *about, cause and (cause.__cause__ or cause), acquisition.blocked_by))

    def report_loss(self, acquisition: Acquisition) -> None:
        """Report it once, from whichever thread gets here first."""
        if acquisition.main is not None:
            (acquisition := acquisition.main).loss()
        if acquisition.is_inherited or not acquisition.unreported.pop(EventKind.LOST, False):
            return
        loss, where = acquisition.loss(), ""
        if acquisition.state in RUNNING and loss is not Loss.CONFLICT:
            where = f". It is still running, at:\n{_stack_of(acquisition.taker)}"
        about = (acquisition.options.label, acquisition.request.key, loss and loss.value, where)
        # This line can't just be left to the hub, which the handler may be blocking for good.
        call_in_application(lambda: log.logger.error("%r lost its lock on %r: %s%s", *about))
        self._emit_with_times(EventKind.LOST, acquisition, acquisition.lost_error())

    def report_reclaims(self, acquisition: Acquisition) -> None:
        for _ in range(acquisition.unreported.pop(EventKind.RECLAIMED, 0)):
            self._emit_with_times(EventKind.RECLAIMED, acquisition)

    def report_end(self, acquisition: Acquisition) -> None:
        """Safe to repeat."""
        self.report_reclaims(acquisition)
        self.report_loss(acquisition)
        for kind in (EventKind.CONFLICTED, EventKind.COMMIT_REFUSED):
            for _ in range(acquisition.unreported.pop(kind, 0)):
                self._emit_with_times(kind, acquisition)
        if acquisition.unreported.pop(EventKind.RELEASED, False):
            self._emit_with_times(EventKind.RELEASED, acquisition)

    def close(self, patience: float) -> None:
        self._worker.stop(patience)

    def _emit_with_times(
        self, kind: EventKind, acquisition: Acquisition, cause: BaseException | None = None
    ) -> None:
        held = min(acquisition.ended_at, now()) - (acquisition.entered_at or now())
        user, label, waited = acquisition.user, acquisition.options.label, acquisition.waited
        self.emit(Event(kind, user, label, waited, held, cause))

    def _deliver(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                call_in_application(listener, event)
            except BaseException as error:
                if may_block() and not isinstance(error, Exception):
                    raise  # it may be the request's own interruption
                log_sparingly("an on_event listener raised", exc_info=True)

    def _work_off(self) -> None:
        self._is_working = True
        while self._backlog:
            self._backlog.popleft()()
        self._is_working = False

    def _drain(self) -> None:
        wait_until(lambda: not self._backlog and not self._is_working, EXIT_PATIENCE)


def _stack_of(task: tuple[int, object]) -> str:
    thread_id, greenlet = task
    # A greenlet has a frame of its own only while it is switched out.
    frame = getattr(greenlet, "gr_frame", None) or current_frames().get(thread_id)
    return "".join(traceback.format_stack(frame)).rstrip() if frame else "(it has ended)"
