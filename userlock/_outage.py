"""The policy for when Redis is down."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from ._user import User

log = logging.getLogger("userlock")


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
        log.exception("the on_unavailable hook raised; failing closed")
        return Decision.FAIL_CLOSED
    if not isinstance(decision, Decision):
        log.error("the on_unavailable hook returned %r, not a Decision; failing closed", decision)
        return Decision.FAIL_CLOSED
    return decision
