"""The errors that callers see. Every fact is an optional keyword, so that pickle rebuilds them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ._contender import Contender
    from ._user import User


class UserLockError(Exception):
    """The base of userlock's errors. A fact that does not apply is None."""

    def __init__(
        self,
        message: str = "",
        *,
        user: "User | None" = None,
        key: str | None = None,
        label: str | None = None,
        waited: float | None = None,
    ) -> None:
        super().__init__(message)
        self.user = user
        self.key = key
        self.label = label
        self.waited = waited


class LockBusy(UserLockError):
    """This block did not run, because the user is busy. Try again later."""

    holders: "Sequence[Contender]" = ()
    """Who was in the way, as `inspect` has them."""


class LockTimeout(LockBusy):
    """The wait ran out."""


class QueueFull(LockBusy):
    """`max_waiters` requests are already waiting for this user."""


class WouldDeadlock(LockBusy):
    """The user is busy, and waiting while holding another user could deadlock."""


class LockUnavailable(UserLockError):
    """This block did not run, because Redis is down. The cause is chained."""


class LockLost(UserLockError):
    """The lease ended before its block did."""


class LockUsageError(UserLockError):
    """The program or its set-up is wrong, and retrying won't help."""


class BadKey(LockUsageError):
    """The request's key is malformed, or a required one is missing. The handler did not run."""


class AnswerLost(UserLockError):
    """A request with this key has committed, but left no answer. The handler did not run again."""


class KeyReused(UserLockError):
    """This key was used for a request with another payload. The handler did not run."""
