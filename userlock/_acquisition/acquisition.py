"""The one object that owns an acquisition: its state, its clocks, and the store's last answer."""

from collections.abc import Hashable
from enum import Enum
from math import inf
from os import getpid
from typing import Any, TypeVar

from .._errors import LockBusy, LockLost, LockUsageError, UserLockError
from .._events import EventKind
from .._mode import Mode
from .._options import Options
from .._runtime import native
from .._runtime.clock import now
from .._runtime.mutex import synchronized
from .._runtime.process import Process
from .._stores.base import (
    Busy,
    Claim,
    Granted,
    Reclaimed,
    Release,
    Renewal,
    Request,
    StoreError,
    margin,
    needs_release,
)
from .._user import User
from .states import RUNNING, TRANSITIONS, State, Step

E = TypeVar("E", bound=UserLockError)

RENEWALS_PER_LEASE = 3


class Loss(Enum):
    EXPIRED = "it could not be renewed in time"
    OVERRAN = "the hold ran past max_hold"
    TAKEN = "its key was deleted or overwritten"
    FORGOTTEN = "Redis restarted or failed over, and the lock could not be reclaimed"
    CONFLICT = "another request committed for this user, and so its own commit was refused"
    INHERITED = "it belongs to the process that this one was forked from"


class Acquisition:
    """One user's lock for one request. Nested holds that re-enter it share it.

    No method blocks or talks to the store. Times are by `now()`.
    """

    def __init__(
        self,
        request: Request,
        user: User,
        options: Options,
        mode: Mode,
        address: str,
        process: Process,
    ) -> None:
        self.request = request
        self.user = user
        self.options = options
        self.mode = mode
        self.name = (address, request.key)  # equal for acquisitions of the same lock
        self.process = process
        self.taker = native.running_task()  # whose stack is logged if the lock is lost

        # Only the request's own thread writes these, and only until it enters or gives up.
        self.answer: Granted | Busy | None = None  # the last that the store gave
        self.server = ""  # that the last try went to
        self.asked_at = 0.0  # when that answer was asked for
        self.in_doubt = False  # an acquire went unanswered, and may have run or may yet
        self.outage: StoreError | LockUsageError | None = None  # under which it fails open
        self.overlap: LockBusy | None = None  # the refusal that an observer would have met
        self.is_skipped = False  # it runs without the lock, and has not failed open
        self.blocked_by: str | None = None  # the label of the first holder in its way
        self.entered_at: float | None = None
        self.waited = 0.0

        # Any thread may change these, through the synchronized methods.
        self._mutex = native.new_reentrant_lock()
        self.state = State.WAITING
        self.leases: set[object] = set()  # of the holds that are inside it
        self.valid_until = inf  # the store keeps the grant at least so long
        self.max_hold_at = inf
        self.due = inf  # when the renewer should next look at it
        self._renew_at = self.ended_at = inf
        self.primary = ""  # that has its lock, if the store can tell a new primary
        self._claim: Claim | None = None
        self._loss: Loss | None = None

        # An id such as "022" needs a second key. The acquisition of that key reports nothing
        # itself, and is released and lost together with the main one, of the plain spelling.
        self.main: Acquisition | None = None
        self.other_spellings: list[Acquisition] = []

        self.units: dict[Any, int] = {}  # weak references to the units of work that it covers
        self.versions: dict[Hashable, Any] = {}  # what checked commits have read, by database
        self.unreported: dict[EventKind, int] = {}
        """How many of each event are owed to the listeners. The thread that pops one reports it."""

    @property
    def is_inherited(self) -> bool:
        return self.process.pid != getpid()

    @property
    def fence(self) -> int:
        return self.answer.fence if isinstance(self.answer, Granted) else 0

    @property
    def is_claim_pending(self) -> bool:
        return self._claim is not None

    @property
    def lasts_until(self) -> float:
        return min(self.valid_until, self.max_hold_at)

    def pending_release(self) -> Release | None:
        """What the store must be told to forget, if it may have anything."""
        if isinstance(self.answer, Granted):
            return Release(self.request, self.answer.fence, self.in_doubt)
        if self.in_doubt or needs_release(self.answer):
            return Release(self.request, 0, self.in_doubt)
        return None

    @synchronized
    def step(self, step: Step) -> bool:
        """Take a step, if it applies to the present state."""
        return self._step(step)

    def finish(self) -> None:
        """It needs no mutex, as no other step leads out of RELEASING."""
        self.state = TRANSITIONS.get((self.state, Step.FINISH), self.state)

    @synchronized
    def enter(self, started: float) -> bool:
        """Start the hold, on the last answer or under the outage. False if it was cancelled."""
        entered_at = now()
        if self.outage is not None:
            self.asked_at = entered_at
        self.due = self.max_hold_at = self.asked_at + self.options.max_hold
        if isinstance(self.answer, Granted):
            self._claim, self.primary = self.answer.claim, self.answer.primary
            self._count_on(self.asked_at, self.answer.seconds)
        if has_entered := self._step(Step.ENTER):
            self.entered_at, self.waited = entered_at, entered_at - started
        return has_entered

    @synchronized
    def skip(self, started: float) -> bool:
        """Start the hold without the lock, and so without clocks. False if it was cancelled."""
        if has_entered := self._step(Step.SKIP):
            self.is_skipped = True
            self.entered_at = self.asked_at = now()
            self.waited = self.entered_at - started
        return has_entered

    @synchronized
    def restart_max_hold(self, starts_at: float) -> None:
        if self.state is not State.UNLOCKED:
            self.max_hold_at = starts_at + self.options.max_hold
            self.due = min(self._renew_at, self.max_hold_at)

    @synchronized
    def extend(self, asked_at: float, seconds: float) -> None:
        """Count on a renewal, unless its reply has come too late: loss is final."""
        if self.loss() is None and self.state is State.HELD:
            self._claim = None
            self._count_on(asked_at, seconds)

    @synchronized
    def to_reclaim(self) -> Renewal | None:
        """What a new primary must give back, unless the hold has ended or lost its lock."""
        # An answer that is read later must not promise more time than is reclaimed here.
        self.confirm_claim()
        self._claim = None
        if self._check_clock() or self.state is not State.HELD:
            return None
        left = self.valid_until - now()
        return Renewal(self.request, self.fence, left + margin(left), self.primary)

    @synchronized
    def note_reclaim(self, reclaimed: Reclaimed) -> None:
        """No clock moves. A reply that has come too late counts for nothing: loss is final."""
        self.primary = reclaimed.primary
        is_held = not self._check_clock() and self.state is State.HELD
        if is_held and reclaimed.is_in_grace and self.main is None:
            self.unreported[EventKind.RECLAIMED] = self.unreported.get(EventKind.RECLAIMED, 0) + 1

    @synchronized
    def postpone(self, moment: float) -> None:
        """Have the renewer come back at `moment`, or when the lease runs out if that is sooner."""
        self.due = min(moment, self.lasts_until)

    @synchronized
    def confirm_claim(self) -> bool:
        """Count on a full lease if the claim of an early entry has been answered with yes."""
        if (claim := self._claim) is None or not claim.is_confirmed():
            return False
        self._claim = None
        if self.state is State.HELD:
            self._count_on(self.asked_at, self.request.lease)
        return True

    def loss(self) -> Loss | None:
        """Why it is lost, if it is. The clock decides, so no other thread has to run first."""
        if self.is_inherited:  # before the mutex, which a thread that the fork ended may hold
            return Loss.INHERITED
        for other in self.other_spellings:
            if reason := other.loss():
                self.lose(reason, Step.LOSE if self.state in RUNNING else Step.FIND_GONE)
        return self._check_clock()

    @synchronized
    def lose(self, reason: Loss, step: Step = Step.LOSE) -> None:
        if self._loss is None and (self.state, step) in TRANSITIONS:
            self._loss = reason
            self.unreported[EventKind.LOST] = 1
            self._step(step)

    def is_on_last_lease(self) -> bool:
        """Whether max_hold ends too soon for another renewal to be of use."""
        return self.valid_until >= self.max_hold_at - 2 * margin(self.request.lease)

    @synchronized
    def add_lease(self, lease: object) -> bool:
        """Let a nested hold in. False if another thread has just ended the last one."""
        if is_running := self.state in RUNNING:
            self.leases.add(lease)
        return is_running

    @synchronized
    def remove_lease(self, lease: object) -> bool:
        """Let a hold out. True for the one call that leaves the acquisition to be released."""
        moment = now()
        if moment >= self.valid_until or moment >= self.max_hold_at:
            self._check_clock()
        was_inside = lease in self.leases
        self.leases.discard(lease)
        if not self.leases and self._step(Step.END):
            self.ended_at = moment
        return was_inside and self.state is State.RELEASING

    def lost_error(self) -> LockLost:
        reason = (self.loss() or Loss.TAKEN).value
        return self.error(
            LockLost,
            f"the lock on {self.request.key!r} is lost, as {reason}; another request may be "
            "running, so roll back",
        )

    def error(self, kind: type[E], message: str, waited: float | None = None) -> E:
        return kind(
            message, user=self.user, key=self.request.key, label=self.options.label, waited=waited
        )

    def _step(self, step: Step) -> bool:
        following = TRANSITIONS.get((state := self.state, step))
        if following is not None and following is not state:  # so that a loop can't undo finish()
            self.state = following
        return following is not None

    @synchronized
    def _check_clock(self) -> Loss | None:
        if self._loss is None and self.state in RUNNING:
            # The handler may have kept the renewer from reading the claim's answer until now.
            if now() >= self.valid_until:
                self.confirm_claim()
            if now() >= self.lasts_until:
                self.lose(Loss.OVERRAN if self.is_on_last_lease() else Loss.EXPIRED)
        return self._loss

    def _count_on(self, asked_at: float, seconds: float) -> None:
        """The store's count began after `asked_at`, so ours ends first."""
        self.valid_until = asked_at + seconds - margin(seconds)
        self._renew_at = asked_at + seconds / RENEWALS_PER_LEASE
        self.due = min(self._renew_at, self.max_hold_at)
