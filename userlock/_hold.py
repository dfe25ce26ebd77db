"""One acquisition of one user: how long it may be counted on, and how it is lost."""

import sys
import traceback
from math import inf
from os import getpid
from time import monotonic
from typing import TypeVar

from ._errors import LockLost, UserLockError
from ._events import Event, EventKind, Reporter
from ._log import log
from ._options import Options
from ._runtime import native
from ._runtime.process import Process
from ._scope import WHOLE_USER, Scope
from ._stores.base import Request, margin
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
        "_announced", "_greenlet", "_left_at", "_loss", "_mutex", "_reported",
        "_reporter", "_thread", "_valid_until", "began", "began_at", "cap", "degraded", "due",
        "ended", "levels", "listed", "name", "options", "outage", "request", "user", "waited",
    )  # fmt: skip

    def __init__(
        self,
        process: Process,
        address: str,
        key: str,
        user: User,
        options: Options,
        reporter: Reporter,
    ) -> None:
        _, lease, max_hold, max_waiters, _, resources, shared, label = options
        scope = Scope(resources, shared) if resources or shared else WHOLE_USER
        lease = lease if lease < max_hold else max_hold
        self.request = Request(key, scope, label, lease, max_waiters, process)
        self.name = (address, key)
        self.user = user
        self.options = options
        self.levels: set[object] = set()
        self.outage: BaseException | None = None  # that it has failed open under
        self.degraded = self.began = self.ended = False
        self.listed = False  # the process's table or the keeper may know of it
        self.waited = self.began_at = 0.0
        self.cap = inf  # when max_hold runs out
        self.due = inf  # when the keeper should next look at it
        self._valid_until = self._left_at = inf
        self._loss: str | None = None
        self._reporter = reporter
        self._reported = self._announced = False
        self._mutex = native.new_reentrant_lock()  # a finalizer may run while it is held
        self._thread = native.thread_id()
        # Only with a hub: collecting a plain thread's greenlet after its end can crash Python.
        self._greenlet = native.current_greenlet() if native.current_hub() is not None else None

    @property
    def inherited(self) -> bool:
        return self.request.process.pid != getpid()

    @property
    def valid_until(self) -> float:
        return min(self._valid_until, self.cap)

    def begin(self, asked_at: float, seconds: float, now: float, capped: bool) -> None:
        """Start the clocks, from before the store was asked for a grant of so many seconds."""
        self.began, self.began_at = True, now
        if capped:
            self.cap = asked_at + self.options.max_hold
        if self.degraded:
            self.due = self.cap
        else:
            self._count_on(asked_at, seconds)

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
            now = monotonic()
            if now >= self._valid_until or now >= self.cap:
                self.loss()
            self.levels.discard(level)
            if not self.levels and not self.ended:
                self._left_at, self.ended = now, True

    def report_start(self) -> None:
        self._announced = True
        kind = EventKind.FAILED_OPEN if self.degraded else EventKind.ACQUIRED
        self._reporter.emit(
            Event(kind, self.user, self.options.label, self.waited, cause=self.outage)
        )

    def report_end(self) -> None:
        """Safe to repeat."""
        self.report_loss()
        was_announced, self._announced = self._announced, False
        if was_announced:
            self._emit(EventKind.RELEASED)

    def has_news(self) -> bool:
        return self._announced or (self._loss is not None and not self._reported)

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
        if seconds > self.request.good_for:
            seconds = self.request.good_for
        self._valid_until = asked_at + seconds - margin(seconds)
        self.due = asked_at + seconds / RENEWALS_PER_LEASE
        if self._valid_until + self.request.lease >= self.cap:
            self.due = self.valid_until if self.is_on_last_lease() else min(self.due, self.cap)

    def _stack(self) -> str:
        # A greenlet has a frame of its own only while it is switched out.
        frame = getattr(self._greenlet, "gr_frame", None)
        frame = frame or sys._current_frames().get(self._thread)
        return "".join(traceback.format_stack(frame)).rstrip() if frame else "(it has ended)"
