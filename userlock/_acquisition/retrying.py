"""The wait between tries, as tenacity's strategies: when to stop, and how long to sleep."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple, TypeAlias

from tenacity import RetryCallState, Retrying, retry_always, wait_fixed, wait_random_exponential
from tenacity.stop import stop_base
from tenacity.wait import wait_base

from .._contender import Contender
from .._errors import LockUsageError
from .._runtime.clock import now
from .._stores import base
from .._stores.base import KEEP_ALIVE, POLL, StoreError
from .wait import Wait

RetryWait: TypeAlias = Callable[[RetryCallState], float]

SHORTEST_SLEEP = 0.001


class Blocked(NamedTuple):
    """The result of a try that did not get the lock."""

    at: float
    recheck: float  # the longest sleep that is safe: the place or the grant must be kept alive
    will_wake: bool = True
    holders: Sequence[Contender] = ()
    failure: StoreError | LockUsageError | None = None
    is_grace: bool = False


class StopAtDeadline(stop_base):
    """Stops after a try that was made at the deadline or later, so the whole wait is used.

    tenacity's own stops count from its first attempt, on a clock that a user's test may freeze.
    """

    def __init__(self, wait: Wait) -> None:
        self._wait = wait

    def __call__(self, retry_state: RetryCallState) -> bool:
        return _result_of(retry_state).at >= self._wait.deadline


class WaitForWakeUp(wait_base):
    """The default pace: back off after a failure, and poll only if no wake-up can be expected."""

    _after_failure = wait_random_exponential(multiplier=POLL, max=KEEP_ALIVE)
    _polling = wait_fixed(POLL)

    def __call__(self, retry_state: RetryCallState) -> float:
        blocked = _result_of(retry_state)
        if blocked.failure:
            return self._after_failure(retry_state)
        return inf if blocked.will_wake else self._polling(retry_state)


_DEFAULT_PACE = WaitForWakeUp()


class WaitAtMost(wait_base):
    """Shortens a strategy's wait, so that it costs no place and ends at the deadline.

    A strategy of the user's own is asked at least twice a second, also if no try is needed.
    """

    def __init__(self, pace: RetryWait | None, wait: Wait) -> None:
        self._pace = _DEFAULT_PACE if pace is None else pace
        self._longest = inf if pace is None else base.KEEP_ALIVE
        self._wait = wait

    def __call__(self, retry_state: RetryCallState) -> float:
        pace, recheck = self._pace(retry_state), _result_of(retry_state).recheck
        return max(SHORTEST_SLEEP, min(pace, recheck, self._longest, self._wait.deadline - now()))


def retry(
    try_again: Callable[[], Blocked | None],
    blocked: Blocked,
    wait: Wait,
    pace: RetryWait | None,
    sleep: Callable[[float], None],
) -> Blocked | None:
    """Go on from a first try that was blocked. Returns the last try's result."""
    # Made for each wait, as a Retrying keeps state that greenlets can't share.
    retrying = Retrying(
        retry=retry_always,
        stop=StopAtDeadline(wait),
        wait=WaitAtMost(pace, wait),
        sleep=sleep,
        retry_error_callback=_result_of,
    )
    for attempt in retrying:
        if attempt.retry_state.attempt_number > 1:
            # Tenacity hears of blocked tries only. Recording a success would keep the user idle
            # for a tenth of the hand-over, and an error is never retried.
            if (result := try_again()) is None:
                return None
            blocked = result
        attempt.retry_state.set_result(blocked)
    return blocked


def _result_of(retry_state: RetryCallState) -> Blocked:
    assert retry_state.outcome is not None
    blocked: Blocked = retry_state.outcome.result()
    return blocked
