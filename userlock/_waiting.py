"""Getting one hold: the tries, the sleeps between them, and the outage policy."""

from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import NamedTuple

from tenacity import RetryCallState, Retrying, wait_random_exponential

from ._engine import Engine
from ._errors import (
    LockBusy,
    LockTimeout,
    LockUnavailable,
    LockUsageError,
    QueueFull,
    WouldDeadlock,
)
from ._hold import Hold, margin
from ._local import table
from ._outage import Decision, Outage, decide
from ._refusals import busy_error
from ._stores.base import KEEP_ALIVE, POLL, Contender, StoreDown, StoreError, Unconfirmed, bells

SHORTEST_SLEEP = 0.001
_after_errors = wait_random_exponential(multiplier=POLL, max=KEEP_ALIVE)


class _NotYet(NamedTuple):
    """A try that did not get in."""

    recheck: float  # the longest sleep that is safe, whatever `retry_wait` says
    will_wake: bool = True
    failure: StoreError | None = None


class Wait:
    """`in_order` says that waiting can't deadlock; `capped`, that max_hold starts on entry."""

    def __init__(
        self, engine: Engine, hold: Hold, started: float, *, in_order: bool, capped: bool
    ) -> None:
        self._engine = engine
        self._hold = hold
        self._started = started
        self._deadline = started + hold.options.wait
        self._in_order = in_order
        self._capped = capped
        self._is_last_try = False
        self._held_elsewhere = False
        self._holders: Sequence[Contender] = ()
        self._failed_open: StoreDown | None = None

    def run(self, outage: StoreDown | None) -> StoreDown | None:
        """Return once the hold has begun. On an error, the caller gives up what it may have.

        A block's users pass on the outage that they failed open under. Past their one deadline,
        that stands in for a try, which would cost each of them another timeout.
        """
        request, waiting = self._hold.request, bells.get()
        waiting[request.token] = request.bell  # first: the wake-up may overtake the reply
        try:
            if outage is not None and monotonic() >= self._deadline:
                self._is_last_try = True
                not_yet = self._apply_policy(outage)
            else:
                not_yet = self._try()
            if not_yet:
                self._keep_trying(not_yet)
        finally:
            waiting.pop(request.token, None)
        return self._failed_open

    def _keep_trying(self, first: _NotYet) -> None:
        # Made here: greenlets can't share a Retrying, and an uncontended hold needs none.
        retrying = Retrying(
            retry=_is_not_yet,
            stop=lambda _: self._is_last_try,
            wait=self._pause,
            sleep=self._hold.request.bell.wait,
            retry_error_callback=self._give_up,
        )
        tried = [first]
        retrying(lambda: tried.pop() if tried else self._try())

    def _pause(self, state: RetryCallState) -> float:
        not_yet = _result_of(state)
        if self._engine.retry_wait is not None:
            pace = self._engine.retry_wait(state)
        elif not_yet.failure:
            pace = _after_errors(state)
        else:
            pace = inf if not_yet.will_wake else POLL
        return max(SHORTEST_SLEEP, min(not_yet.recheck, self._deadline - monotonic(), pace))

    def _try(self) -> _NotYet | None:
        self._refuse_if_stopped()
        self._is_last_try = monotonic() >= self._deadline
        # One that failed open and waited for its turn asks again, as Redis may be back by now.
        if self._hold.degraded and (not_yet := self._take_turn_in_process()):
            return not_yet
        try:
            return self._try_in_store()
        except StoreError as error:
            failure = error
        return self._apply_policy(failure)

    def _try_in_store(self) -> _NotYet | None:
        hold, request = self._hold, self._hold.request
        queue = self._in_order and not self._is_last_try
        for _ in range(2):
            asked_at = monotonic()
            busy = self._engine.store.acquire(request, queue=queue)
            self._refuse_if_stopped()
            self._stop_failing_open()
            # A grant that aged on its way here (a stalled hub, say) is asked for once more.
            if busy or monotonic() - asked_at < request.good_for / 3:
                break
        self._held_elsewhere = busy is not None and busy.held_elsewhere
        self._holders = busy.holders if busy else ()
        if busy:
            if busy.queue_full:
                raise self._queue_full()
            return self._blocked(busy.recheck, busy.will_wake)
        if monotonic() - asked_at >= request.good_for - margin(request.good_for):
            return _NotYet(recheck=0)
        if not table.get().enter(hold):
            # A block that failed open is still running. Each further try refreshes the grant.
            return self._blocked(min(POLL, request.lease / 3))
        self._begin(asked_at)
        return None

    def _apply_policy(self, failure: StoreError) -> _NotYet | None:
        hold = self._hold
        if isinstance(failure, StoreDown):
            is_open = hold.degraded or self._decide(failure) is Decision.FAIL_OPEN
            if is_open and not self._held_elsewhere and not failure.saw_holder:
                return self._fail_open(failure)
        self._stop_failing_open()
        # A try that failed past the deadline counts as the last: another would only add a timeout.
        self._is_last_try = monotonic() >= self._deadline
        return _NotYet(KEEP_ALIVE if hold.request.standing else inf, failure=failure)

    def _decide(self, failure: StoreDown) -> Decision:
        hold = self._hold
        outage = Outage(hold.user, hold.options.label, _cause_of(failure), self._waited())
        decision = decide(hold.options.on_unavailable, outage)
        if decision is Decision.FAIL_CLOSED:
            raise self._unavailable(failure)
        return decision

    def _fail_open(self, failure: StoreDown) -> _NotYet | None:
        self._refuse_if_stopped()
        self._hold.degraded, self._failed_open = True, failure
        if not_yet := self._take_turn_in_process():
            return not_yet
        self._engine.keeper_of(self._hold).give_up(self._hold)
        self._begin(monotonic())
        return None

    def _stop_failing_open(self) -> None:
        if self._hold.degraded:
            table.get().leave(self._hold)
            self._hold.degraded, self._failed_open = False, None

    def _take_turn_in_process(self) -> _NotYet | None:
        hold, local = self._hold, table.get()
        if local.enter(hold):
            return None
        not_yet = self._blocked(POLL)
        if not self._is_last_try and local.waiters_ahead_of(hold) >= hold.options.max_waiters:
            raise self._queue_full()
        return not_yet

    def _begin(self, asked_at: float) -> None:
        self._hold.begin(asked_at, capped=self._capped)
        self._engine.keeper_of(self._hold).keep(self._hold)

    def _blocked(self, recheck: float, will_wake: bool = True) -> _NotYet:
        if not self._in_order:
            raise self._refusal(
                WouldDeadlock,
                "is busy, and waiting while holding a key that sorts after it could deadlock",
                "take both users at once with hold_all() or also=",
            )
        return _NotYet(recheck, will_wake)

    def _refuse_if_stopped(self) -> None:
        if self._hold.inherited:
            message = "the process forked during this wait, which stays the parent's"
            raise self._hold.error(LockUsageError, message)
        if self._engine.closed:
            raise self._hold.error(LockUsageError, "this UserLock was closed during the wait")

    def _give_up(self, state: RetryCallState) -> None:
        if failure := _result_of(state).failure:
            raise self._unavailable(failure)
        raise self._refusal(LockTimeout, f"was still busy after {self._waited():.3f} s")

    def _queue_full(self) -> LockBusy:
        cap = self._hold.options.max_waiters
        return self._refusal(QueueFull, f"is busy and its queue is full (max_waiters={cap})")

    def _refusal(
        self, kind: type[LockBusy], what: str, advice: str = "try again later"
    ) -> LockBusy:
        return busy_error(kind, self._hold, self._holders, self._waited(), what, advice)

    def _unavailable(self, failure: StoreError) -> LockUnavailable:
        if isinstance(failure, Unconfirmed):
            # Only now, when no try follows: a late copy of this would free that try's grant.
            self._engine.store.release([self._hold.request])
        message = f"could not lock {self._hold.request.key!r}, so try again later: {failure}"
        error = self._hold.error(LockUnavailable, message, self._waited())
        error.__cause__ = _cause_of(failure)
        return error

    def _waited(self) -> float:
        return monotonic() - self._started


def _is_not_yet(state: RetryCallState) -> bool:
    assert state.outcome is not None
    # Raised here, since tenacity would take an exception that is falsy for a success.
    if (error := state.outcome.exception()) is not None:
        raise error
    return state.outcome.result() is not None


def _result_of(state: RetryCallState) -> _NotYet:
    assert state.outcome is not None
    not_yet: _NotYet = state.outcome.result()
    return not_yet


def _cause_of(failure: StoreError) -> BaseException:
    return failure.__cause__ or failure
