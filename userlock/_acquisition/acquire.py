"""Taking one user's lock: the tries, and the outage policy. `retrying.py` paces them."""

from collections.abc import Callable, Sequence
from logging import INFO
from math import inf
from os import getpid

from .._contender import Contender
from .._errors import (
    LockBusy,
    LockClosed,
    LockTimeout,
    LockUnavailable,
    LockUsageError,
    QueueFull,
    WouldDeadlock,
)
from .._log import log_sparingly
from .._mode import Mode
from .._outage import Decision, Outage, decide
from .._runtime.clock import now
from .._stores import base
from .._stores.base import (
    Answer,
    Busy,
    Failed,
    Grace,
    Granted,
    StoreDown,
    StoreError,
    Unconfirmed,
    margin,
)
from .._stores.waiters import Waiter
from .acquisition import RENEWALS_PER_LEASE, Acquisition
from .manager import LockManager
from .refusals import busy_error, grace_error, in_the_way
from .retrying import Blocked, retry
from .states import OVER, Step
from .wait import Wait

LONGEST_UNWATCHED = 1.0  # half of the shortest default grace


class Acquirer(Waiter):
    """Gets one acquisition into its hold, and ends there. Other threads only wake it.

    `is_in_order` is given if the caller may hold a lock whose key sorts after this one's. It says
    whether waiting is safe from deadlock. `before_sleep` is called once, if it comes to waiting.
    """

    def __init__(
        self,
        manager: LockManager,
        acquisition: Acquisition,
        wait: Wait,
        is_in_order: Callable[[], bool] | None,
        before_sleep: Callable[[], None] | None = None,
    ) -> None:
        self._manager = manager
        self._acquisition = acquisition
        self._wait = wait
        self._started = wait.started
        self._own_turn_since = now()  # the hold's earlier users have had their own graces
        self._is_in_order = is_in_order
        self._before_sleep = before_sleep
        self.request = acquisition.request
        self._last: Answer | None = None  # to the last try, also if that failed

    def acquire(self) -> None:
        """Return once the acquisition has entered. On an error, the caller must give it up."""
        self._manager.unfinished[self._acquisition] = self._manager
        if self._acquisition.mode is Mode.ENFORCE:
            self._wait_for_lock(self._wait.outage)
        else:
            self._run_regardless(self._wait.outage)
        self._wait.outage = self._acquisition.outage

    def _wait_for_lock(self, earlier_outage: StoreError | LockUsageError | None) -> None:
        """Past the deadline, `earlier_outage` stands in for a try, which would cost a timeout."""
        waiters, token = self._manager.waiters, self.request.token
        try:
            waiters[token] = self  # first, since a wake-up can overtake the reply
            is_known = earlier_outage is not None and now() >= self._wait.deadline
            # The first try is made here: tenacity would add a fifth to an uncontended hold.
            blocked = self._try(Failed(earlier_outage) if earlier_outage and is_known else None)
            if blocked:
                pace = self._manager.retry_wait
                blocked = retry(self._try, blocked, self._wait, pace, self._sleep)
        finally:
            waiters.pop(token, None)
        if blocked and blocked.failure:
            raise self._unavailable(blocked.failure)
        if blocked and blocked.is_grace:
            raise grace_error(self._acquisition, blocked.holders, now() - self._started)
        if blocked:
            raise self._refusal(LockTimeout, blocked.holders)

    def _sleep(self, seconds: float) -> None:
        if (before_sleep := self._before_sleep) is not None:
            self._before_sleep = None
            before_sleep()
        self.sleep(seconds)

    def _run_regardless(self, earlier_outage: StoreError | LockUsageError | None) -> None:
        """For the modes that never wait: OBSERVE tries once, and OFF not at all."""
        acquisition, manager = self._acquisition, self._manager
        self._wait.deadline, self._is_in_order = self._started, None
        if acquisition.mode is Mode.OBSERVE:
            if (blocked := self._try(Failed(earlier_outage) if earlier_outage else None)) is None:
                return
            if blocked.failure:
                if not isinstance(blocked.failure, StoreDown):  # an outage is logged by its breaker
                    log_sparingly("requests run without the lock: %s", blocked.failure)
                acquisition.outage = blocked.failure
                acquisition.step(Step.FAIL_OPEN)
                manager.table.force(acquisition)
                self._enter()
                return
            if not blocked.is_grace:
                acquisition.overlap = self._refusal(LockTimeout, blocked.holders)
            self._withdraw()
        manager.table.force(acquisition)  # where a nested hold will look for its lock
        if not acquisition.skip(self._started):
            self._raise_if_stopped()

    def _try(self, known_answer: Answer | None = None) -> Blocked | None:
        """Take the lock and return None, or say what is in the way, or raise a refusal."""
        acquisition, table, tried_at = self._acquisition, self._manager.table, now()
        if self._last is not None:
            self._raise_if_stopped()

        # 1. A request that is failing open waits for the holds of its own process. Then it
        #    asks the store once more, since Redis may be back.
        if acquisition.outage is not None and not table.enter(acquisition):
            return self._wait_to_fail_open(tried_at)

        # 2. Ask the store. A try that begins past the deadline is the last, and leaves the queue.
        #    If waiting could deadlock, it does not queue until step 4 has ruled that out.
        queue = tried_at < self._wait.deadline and self._is_in_order is None
        answer = self._last = known_answer or self._ask(queue)
        age = now() - acquisition.asked_at
        if is_aged := type(answer) is Granted and age >= _fresh_for(answer):
            # The grant aged on its way here, in a stalled hub perhaps. Asking again renews it.
            answer = self._last = self._ask(queue)
            age = now() - acquisition.asked_at
        self._raise_if_stopped()

        # 3. No answer: the policy decides between refusing, trying again and failing open.
        if type(answer) is Failed:
            if not self._should_fail_open(answer):
                self._stop_failing_open()
                is_queued = base.needs_release(acquisition.answer)
                # Timed by its end: one more try after the deadline would only add a timeout.
                return Blocked(now(), base.KEEP_ALIVE if is_queued else inf, failure=answer.error)
            if not table.enter(acquisition):
                return self._wait_to_fail_open(tried_at)
            self._enter()
            return None
        if acquisition.outage is not None:
            self._stop_failing_open()

        # 4. The user is busy, or a new primary is in its grace. A grace ends by itself, so waiting
        #    for it can't deadlock.
        if type(answer) is Busy:
            if answer.queue_full:
                raise self._refusal(QueueFull, answer.holders)
            if answer.grace is not None:
                self._wait_out(answer.grace)
                return Blocked(tried_at, answer.recheck, holders=answer.holders, is_grace=True)
            self._note_blocked(answer.holders)
            recheck = answer.recheck if queue else 0
            return Blocked(tried_at, recheck, answer.will_wake, answer.holders)

        # 5. The lock is granted. It is of no use if it has run out already, and it must wait for
        #    a hold of this process that failed open. Each further try renews it meanwhile.
        if is_aged and age >= answer.seconds - margin(answer.seconds):
            return Blocked(tried_at, recheck=0)
        if not table.enter(acquisition):
            self._note_blocked(table.describe(acquisition.name))
            return Blocked(tried_at, min(base.POLL, answer.seconds / RENEWALS_PER_LEASE))
        self._enter()
        return None

    def _ask(self, queue: bool) -> Answer:
        acquisition, store, last = self._acquisition, self._manager.store, self._last
        request, was_in_doubt = acquisition.request, acquisition.in_doubt
        answer: Answer | None = None
        acquisition.asked_at = now()
        # A woken waiter claims its reservation. A late copy of an unanswered acquire could have
        # changed its place since the last answer, so in that case it asks like anyone else.
        if type(last) is Busy and (offer := self.take_offer()) and not was_in_doubt:
            answer = store.claim(request, last, offer)
        if answer is None:
            acquisition.in_doubt = True  # in case the caller is killed before it has the answer
            answer = store.acquire(request, queue, acquisition.answer)
        if type(answer) is not Failed:
            acquisition.answer = answer
        acquisition.server = answer.server
        acquisition.in_doubt = was_in_doubt or answer.in_doubt
        return answer

    def _wait_out(self, grace: Grace) -> None:
        log_sparingly("no lock is granted for a moment, as a Redis server is new", level=INFO)
        if self.request.waits_for_grace:
            self._wait.extend_for(grace, self._own_turn_since)

    def _enter(self) -> None:
        acquisition, manager = self._acquisition, self._manager
        if acquisition.outage is not None:
            self._withdraw()
        if not acquisition.enter(self._started):
            self._raise_if_stopped()
        manager.renewers[acquisition.server].watch(acquisition)

    def _withdraw(self) -> None:
        """Its place, or a grant that it won't use, would hold up other processes."""
        self._manager.releaser.withdraw(self._acquisition)
        self._acquisition.answer, self._acquisition.in_doubt = None, False

    def _should_fail_open(self, failed: Failed) -> bool:
        """If so, the acquisition is now FAILING_OPEN. Raises if the policy is to fail closed."""
        acquisition, error = self._acquisition, failed.error
        if acquisition.mode is Mode.OBSERVE:  # which asks no policy
            return False
        if isinstance(error, LockUsageError):
            raise error
        if not isinstance(error, StoreDown):
            return False
        decision = Decision.FAIL_OPEN
        if acquisition.outage is None:
            cause, elapsed = error.__cause__ or error, now() - self._started
            outage = Outage(acquisition.user, acquisition.options.label, cause, elapsed)
            decision = decide(acquisition.options.on_unavailable, outage)
            self._raise_if_stopped()  # the hook may have forked
        if decision is Decision.FAIL_CLOSED:
            raise self._unavailable(error)
        # The process's table can't keep a request away from a holder that is not in it.
        seen = acquisition.answer
        if failed.held_elsewhere or (isinstance(seen, Busy) and seen.held_elsewhere):
            return False
        if decision is Decision.FAIL_OPEN:
            acquisition.outage = error
            acquisition.step(Step.FAIL_OPEN)
        return decision is Decision.FAIL_OPEN

    def _stop_failing_open(self) -> None:
        if self._acquisition.step(Step.STOP_FAILING_OPEN):
            self._manager.table.leave(self._acquisition)
            self._acquisition.outage = None

    def _wait_to_fail_open(self, tried_at: float) -> Blocked:
        acquisition = self._acquisition
        self._note_blocked(self._manager.table.describe(acquisition.name))
        ahead = self._manager.table.waiters_ahead_of(acquisition)
        if tried_at < self._wait.deadline and ahead >= acquisition.options.max_waiters:
            raise self._refusal(QueueFull)
        return Blocked(tried_at, base.POLL)

    def _note_blocked(self, holders: Sequence[Contender]) -> None:
        """Raises if waiting for them could deadlock."""
        acquisition = self._acquisition
        if holders and acquisition.blocked_by is None:
            acquisition.blocked_by = in_the_way(self.request.scope, holders)[0].label
        if self._is_in_order is not None and not self._is_in_order():
            raise self._refusal(WouldDeadlock, holders)
        self._is_in_order = None

    def _raise_if_stopped(self) -> None:
        acquisition = self._acquisition
        if acquisition.process.pid != getpid():
            message = "the process forked during this wait, which stays the parent's"
        elif self._manager.closed:
            raise acquisition.error(LockClosed, "this UserLock was closed during the wait")
        elif acquisition.state in OVER:
            message = "another thread ended this request during its wait"
        else:
            return
        raise acquisition.error(LockUsageError, message)

    def _refusal(
        self, kind: type[LockTimeout | QueueFull | WouldDeadlock], holders: Sequence[Contender] = ()
    ) -> LockBusy:
        holders = holders or self._manager.table.describe(self._acquisition.name)
        return busy_error(kind, self._acquisition, holders, now() - self._started)

    def _unavailable(self, failure: StoreError | LockUsageError) -> LockUnavailable:
        acquisition = self._acquisition
        if not isinstance(failure, StoreDown):  # an outage is logged by its breaker
            log_sparingly("requests are refused: %s", failure)
        if isinstance(failure, Unconfirmed):
            # The primary is up and has the grant. It is released only now that no try follows,
            # since a late copy of the release would free that try's grant.
            acquisition.step(Step.GIVE_UP)
            self._manager.releaser.release([acquisition])
        message = f"could not lock {acquisition.request.key!r}, so try again later: {failure}"
        error = acquisition.error(LockUnavailable, message, now() - self._started)
        error.__cause__ = failure.__cause__ or failure
        return error


def _fresh_for(grant: Granted) -> float:
    """Until a request has entered, nobody renews its grant or reclaims it from a new primary."""
    return min(grant.seconds / RENEWALS_PER_LEASE, LONGEST_UNWATCHED if grant.primary else inf)
