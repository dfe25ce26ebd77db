"""One acquisition of one user: how long it may be counted on, and how it is lost."""

import sys
import traceback
from collections.abc import Hashable
from math import inf
from time import monotonic
from typing import TypeVar

from ._errors import LockLost, UserLockError
from ._events import Event, EventKind, Reporter
from ._log import log
from ._options import Options
from ._runtime import native
from ._runtime.process import process_id
from ._scope import Scope
from ._stores.base import Request
from ._user import User

E = TypeVar("E", bound=UserLockError)

EXPIRED = "it could not be renewed in time"
OVERRAN = "the block ran past max_hold"
TAKEN = "its key was deleted or overwritten"
INHERITED = "it belongs to the process that this one was forked from"

RENEWALS_PER_LEASE = 3


class Hold:
    """Shared by the nested blocks that re-enter it, and ended by the last of them."""

    __slots__ = (
        "_announced", "_greenlet", "_left_at", "_loss", "_mutex", "_process", "_reported",
        "_reporter", "_thread", "_valid_until", "began", "began_at", "cap", "degraded", "due",
        "ended", "levels", "listed", "name", "options", "request", "user", "waited",
    )  # fmt: skip

    def __init__(
        self, address: Hashable, key: str, user: User, options: Options, reporter: Reporter
    ) -> None:
        self.name = (address, key)
        self.user = user
        self.options = options
        self.request = Request(
            key,
            Scope(options.resources, options.shared),
            options.label,
            min(options.lease, options.max_hold),
            options.max_waiters,
        )
        self.levels: set[object] = set()
        self.degraded = False
        self.listed = False  # the process's table or the keeper may know of it
        self.began = False
        self.ended = False
        self.waited = self.began_at = 0.0
        self._left_at = inf
        self._reporter = reporter
        self._announced = False
        self.cap = inf  # when max_hold runs out
        self.due = inf  # when the keeper should next look at it
        self._valid_until = inf
        self._loss: str | None = None
        self._reported = False
        self._mutex = native.new_reentrant_lock()  # a finalizer may run while it is held
        self._process = process_id()
        self._thread = native.thread_id()
        # Only with a hub: collecting a plain thread's greenlet after its end can crash Python.
        self._greenlet = native.current_greenlet() if native.current_hub() is not None else None

    @property
    def inherited(self) -> bool:
        return self._process != process_id()

    @property
    def valid_until(self) -> float:
        return min(self._valid_until, self.cap)

    def begin(self, asked_at: float, *, capped: bool) -> None:
        """Start the clocks, from before the store was asked."""
        self.began, self.began_at = True, monotonic()
        if capped:
            self.cap = asked_at + self.options.max_hold
        if self.degraded:
            self.due = self.cap
        else:
            self._count_on(asked_at, self.request.lease)

    def start_cap(self, delay: float = 0.0) -> None:
        """Start max_hold, for a user that was held while its block waited for something else."""
        self.cap = monotonic() + delay + self.options.max_hold
        self.due = min(self.due, self.cap)

    def extend(self, asked_at: float, seconds: float) -> None:
        with self._mutex:
            if not self.loss():  # a reply that comes too late can't undo a loss
                self._count_on(asked_at, seconds)

    def loss(self) -> str | None:
        """Why it is lost, if it is. The clock decides, so no other thread has to run first."""
        if self.inherited:
            return INHERITED
        with self._mutex:
            if not self._loss and not self.ended and monotonic() >= self.valid_until:
                self._loss = OVERRAN if self.is_on_last_lease() else EXPIRED
            return self._loss

    def lose(self, reason: str) -> None:
        with self._mutex:
            self._loss = self._loss or reason

    def is_on_last_lease(self) -> bool:
        return self.degraded or self._valid_until >= self.cap - 2 * margin(self.request.lease)

    def add_level(self, level: object) -> bool:
        """False if another thread has just released the last level."""
        with self._mutex:
            if not self.ended:
                self.levels.add(level)
            return not self.ended

    def drop_level(self, level: object) -> None:
        with self._mutex:
            self.loss()
            self.levels.discard(level)
            self.ended = not self.levels
            if self.ended:
                self._left_at = min(self._left_at, monotonic())

    def report_start(self, outage: BaseException | None) -> None:
        self._announced = True
        kind = EventKind.FAILED_OPEN if self.degraded else EventKind.ACQUIRED
        cause = outage if self.degraded else None
        self._reporter.emit(Event(kind, self.user, self.options.label, self.waited, cause=cause))

    def report_end(self) -> None:
        """Safe to repeat."""
        self.report_loss()
        was_announced, self._announced = self._announced, False
        if was_announced:
            self._emit(EventKind.RELEASED)

    def has_news(self) -> bool:
        return self._announced or bool(self._loss and not self._reported)

    def report_loss(self) -> None:
        """Report a loss once, from whichever thread gets here first."""
        if self.inherited:
            return
        with self._mutex:
            if self._reported or not self._loss:
                return
            self._reported = True
        log.error(
            "%r lost its lock on %r: %s%s",
            self.options.label,
            self.request.key,
            self._loss,
            "" if self.ended else f". It runs on unprotected, and stands at:\n{self._stack()}",
        )
        self._emit(EventKind.LOST, self.lost_error())

    def lost_error(self) -> LockLost:
        return self.error(
            LockLost,
            f"the lock on {self.request.key!r} is lost, as {self.loss()}; another request may be "
            "running, so roll back",
        )

    def error(self, kind: type[E], message: str, waited: float | None = None) -> E:
        return kind(
            message, user=self.user, key=self.request.key, label=self.options.label, waited=waited
        )

    def _emit(self, kind: EventKind, cause: BaseException | None = None) -> None:
        held = min(self._left_at, monotonic()) - self.began_at
        self._reporter.emit(Event(kind, self.user, self.options.label, self.waited, held, cause))

    def _count_on(self, asked_at: float, seconds: float) -> None:
        seconds = min(seconds, self.request.good_for)
        self._valid_until = asked_at + seconds - margin(seconds)
        renew_at = asked_at + seconds / RENEWALS_PER_LEASE
        self.due = self.valid_until if self.is_on_last_lease() else min(renew_at, self.cap)

    def _stack(self) -> str:
        # A greenlet has a frame of its own only while it is switched out.
        frame = getattr(self._greenlet, "gr_frame", None)
        frame = frame or sys._current_frames().get(self._thread)
        return "".join(traceback.format_stack(frame)).rstrip() if frame else "(it has ended)"


def margin(seconds: float) -> float:
    """How much sooner than the store a holder gives up: for clock drift, and Redis's whole ms."""
    return min(seconds * 0.01 + 0.001, seconds / 4)
