"""The policy for when Redis is down."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from ._log import log_sparingly
from ._user import User


class Decision(Enum):
    """What to do with a request while Redis is down."""

    FAIL_CLOSED = "fail_closed"
    """Raise `LockUnavailable`."""
    FAIL_OPEN = "fail_open"
    """Run the block, serialized inside this process only."""
    RETRY = "retry"
    """Keep trying until the wait ends, then fail closed."""


@dataclass(frozen=True, slots=True)
class Outage:
    """What an `on_unavailable` hook is told. `elapsed` is the seconds this request has spent."""

    user: User
    label: str
    error: BaseException
    elapsed: float


Policy: TypeAlias = Decision | Callable[[Outage], Decision]


def decide(policy: Policy, outage: Outage) -> Decision:
    if isinstance(policy, Decision):
        return policy
    try:
        decision: object = policy(outage)
    except Exception:
        log_sparingly("the on_unavailable hook raised; failing closed", exc_info=True)
        return Decision.FAIL_CLOSED
    if not isinstance(decision, Decision):
        log_sparingly(
            "the on_unavailable hook returned %r, not a Decision; failing closed", decision
        )
        return Decision.FAIL_CLOSED
    return decision
