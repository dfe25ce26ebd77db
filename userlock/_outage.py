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
    """Run the hold without the lock. It still waits for the user's holds in this process."""
    RETRY = "retry"
    """Keep trying until the wait ends, then fail closed."""


@dataclass(frozen=True, slots=True)
class Outage:
    """What an `on_unavailable` hook is told about a request that can't reach Redis."""

    user: User
    """Whose lock the request wants."""
    label: str
    """The request's label, which by default is its handler's name."""
    error: BaseException
    """The error that the attempt to reach Redis gave."""
    elapsed: float
    """The seconds that the request has spent on its lock so far."""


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
