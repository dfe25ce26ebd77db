"""Getting one hold: the tries, the sleeps between them, and the outage policy."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from os import getpid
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
from ._hold import Hold
from ._log import log_sparingly
from ._outage import Decision, Outage, decide
from ._refusals import busy_error
from ._stores.base import (
    KEEP_ALIVE,
    POLL,
    Busy,
    Contender,
    StoreDown,
    StoreError,
    Unconfirmed,
    margin,
)

SHORTEST_SLEEP = 0.001
_after_errors = wait_random_exponential(multiplier=POLL, max=KEEP_ALIVE)


class _NotYet(NamedTuple):
    """A try that did not get in."""

    recheck: float  # the longest sleep that is safe, whatever `retry_wait` says
    will_wake: bool = True
    failure: StoreError | None = None


class _Entered(Exception):
    """Takes a woken waiter straight out of tenacity's loop, while its user stands idle."""


class Wait:
    """`capped` says that max_hold starts on entry."""

    may_queue: Callable[[], bool] | None = None
    """Set if waiting could deadlock. It is asked when the user proves busy."""
    _is_last_try = _held_elsewhere = _has_asked_twice = False
    _holders: Sequence[Contender] = ()
    _failed_open: StoreDown | None = None

    def __init__(self, engine: Engine, hold: Hold, started: float, capped: bool) -> None:
        self._engine = engine
        self._hold = hold
        self._started = started
        self._deadline = started + hold.options.wait
        self._capped = capped

    def run(self, outage: StoreDown | None) -> StoreDown | None:
        """Return once the hold has begun. On an error, the caller gives up what it may have.

        A block's users pass on the outage that they failed open under. Past their one deadline,
        that stands in for a try, which would cost each of them another timeout.
        """
        request, waiting = self._hold.request, self._engine.waiting
        waiting[request.token] = request  # first: the wake-up may overtake the reply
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
            sleep=self._sleep,
            retry_error_callback=self._give_up,
        )
        tried = [first]
        with suppress(_Entered):
            retrying(lambda: tried.pop() if tried else self._try_again())

    def _sleep(self, seconds: float) -> None:
        request = self._hold.request
        request.sleep(seconds)
        if request.offer and not self._hold.degraded:
            asked_at = monotonic()
            granted = self._engine.store.claim(request)
            if granted and self._go_on(None, asked_at, granted) is None:
                raise _Entered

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
        store, hold, request = self._engine.store, self._hold, self._hold.request
        asked_at = monotonic()
        self._is_last_try = asked_at >= self._deadline
        # One that failed open and waited for its turn asks again, as Redis may be back by now.
        if hold.degraded and (not_yet := self._take_turn_in_process()):
            return not_yet
        try:
            busy = store.acquire(request, not self._is_last_try and not self.may_queue)
        except StoreError as error:
            failure = error
        else:
            return self._go_on(busy, asked_at, request.good_for)
        return self._apply_policy(failure)

    def _try_again(self) -> _NotYet | None:
        self._refuse_if_stopped()
        return self._try()

    def _go_on(self, busy: Busy | None, asked_at: float, seconds: float) -> _NotYet | None:
        """Act on the store's answer: `busy`, or a grant for so many seconds from `asked_at`."""
        engine, hold, now = self._engine, self._hold, monotonic()
        if engine.closed or engine.process.pid != getpid():
            self._refuse_if_stopped()
        if hold.degraded:
            self._stop_failing_open()
        if busy:
            self._held_elsewhere, self._holders = busy.held_elsewhere, busy.holders
            if busy.queue_full:
                raise self._queue_full()
            if self.may_queue and self.may_queue():
                self.may_queue = None
                return _NotYet(recheck=0)
            return self._blocked(busy.recheck, busy.will_wake)
        self._held_elsewhere = False
        if now - asked_at >= seconds / 3:  # it aged on its way here, in a stalled hub perhaps
            self._has_asked_twice = not self._has_asked_twice
            if self._has_asked_twice:
                return self._try()
            if now - asked_at >= seconds - margin(seconds):
                return _NotYet(recheck=0)
        if not engine.table.enter(hold):
            # A block that failed open is still running. Each further try refreshes the grant.
            self._holders = ()
            return self._blocked(min(POLL, seconds / 3))
        hold.begin(asked_at, seconds, now, self._capped)
        engine.keeper_of(hold).keep(hold)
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
        hold, keeper, now = self._hold, self._engine.keeper_of(self._hold), monotonic()
        hold.outage = _cause_of(failure)
        keeper.give_up(hold)
        hold.begin(now, inf, now, self._capped)
        keeper.keep(hold)
        return None

    def _stop_failing_open(self) -> None:
        if self._hold.degraded:
            self._engine.table.leave(self._hold)
            self._hold.degraded, self._failed_open = False, None

    def _take_turn_in_process(self) -> _NotYet | None:
        hold, local = self._hold, self._engine.table
        if local.enter(hold):
            return None
        not_yet = self._blocked(POLL)
        if not self._is_last_try and local.waiters_ahead_of(hold) >= hold.options.max_waiters:
            raise self._queue_full()
        return not_yet

    def _blocked(self, recheck: float, will_wake: bool = True) -> _NotYet:
        if self.may_queue and not self.may_queue():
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
        if not isinstance(failure, StoreDown):  # which its breaker logs
            log_sparingly("requests are refused: %s", failure)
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
