"""One acquisition of one user: how long it may be counted on, and how it is lost."""

import logging
import sys
import traceback
from collections.abc import Hashable
from math import inf
from time import monotonic
from typing import TypeVar

from ._errors import UserLockError
from ._options import Options
from ._runtime import native
from ._runtime.process import process_id
from ._scope import Scope
from ._stores.base import Request
from ._user import User

log = logging.getLogger("userlock")

E = TypeVar("E", bound=UserLockError)

EXPIRED = "it could not be renewed in time"
OVERRAN = "the block ran past max_hold"
TAKEN = "its key was deleted or overwritten"
INHERITED = "it belongs to the process that this one was forked from"

RENEWALS_PER_LEASE = 3


class Hold:
    """Shared by the nested blocks that re-enter it, and ended by the last of them."""

    __slots__ = (
        "_greenlet", "_loss", "_mutex", "_process", "_reported", "_thread", "_valid_until",
        "began", "cap", "degraded", "due", "ended", "levels", "listed", "name", "options",
        "request", "user",
    )  # fmt: skip

    def __init__(self, address: Hashable, key: str, user: User, options: Options) -> None:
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
        self.began = True
        if capped:
            self.cap = asked_at + self.options.max_hold
        if self.degraded:
            self.due = self.cap
        else:
            self._count_on(asked_at, self.request.lease)

    def start_cap(self) -> None:
        """Start max_hold now, for a user that was held while its block waited for others."""
        self.cap = monotonic() + self.options.max_hold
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

    def report_loss(self) -> None:
        """Log a loss once, from whichever thread gets here first."""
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

    def error(self, kind: type[E], message: str, waited: float | None = None) -> E:
        return kind(
            message, user=self.user, key=self.request.key, label=self.options.label, waited=waited
        )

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
