"""The errors that callers see. Every fact is an optional keyword, so that pickle rebuilds them."""

from collections.abc import Sequence
from typing import Any

from ._contender import Contender


class UserLockError(Exception):
    """The base of userlock's errors. An attribute that does not apply to an error is None."""

    def __init__(
        self,
        message: str = "",
        *,
        user: Any = None,
        key: str | None = None,
        label: str | None = None,
        waited: float | None = None,
    ) -> None:
        super().__init__(message)
        self.user = user
        """The `User` whom the error is about."""
        self.key = key
        """The Redis key of that user's lock."""
        self.label = label
        """The label of the hold that got the error. By default it is the handler's name."""
        self.waited = waited
        """The seconds that the hold had waited for its lock."""


class LockBusy(UserLockError):
    """This hold did not run, because the user is busy. Try again later."""

    holders: Sequence[Contender] = ()
    """The requests that were in the way, as `UserLock.inspect` describes them."""


class LockTimeout(LockBusy):
    """This hold did not run, because the user was still busy when its `wait` ran out."""


class QueueFull(LockBusy):
    """This hold did not run, because `max_waiters` requests already wait for its user."""


class WouldDeadlock(LockBusy):
    """This hold did not run, because waiting for its user inside another hold could deadlock.

    Take both users at once with `hold_all`, or with `also=`.
    """


class LockUnavailable(UserLockError):
    """This hold did not run, because Redis is down. The cause is chained."""


class LockLost(UserLockError):
    """The lease ended before its hold did, or a commit was refused and rolled back.

    Another request of this user may have run meanwhile, and part of this hold has run.
    """


class LockUsageError(UserLockError):
    """The program or its set-up is wrong, and retrying won't help."""


class LockClosed(LockUsageError, LockUnavailable):
    """This hold did not run, because its `UserLock` is closed.

    Another process can serve the request, so adapters treat this as they do an outage.
    """

    def __init__(self, message: str = "this UserLock is closed", **facts: Any) -> None:
        super().__init__(message, **facts)


class BadKey(LockUsageError):
    """The request's key is malformed, or a required one is missing. The handler did not run."""


class AnswerLost(UserLockError):
    """A request with this key has committed, but left no answer. The handler did not run again."""


class KeyReused(UserLockError):
    """This key was used for a request with another payload. The handler did not run."""
