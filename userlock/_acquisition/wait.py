"""The one wait that all the users of a hold share."""

from .._errors import LockUsageError
from .._options import Options
from .._runtime.clock import now
from .._stores.base import Grace, StoreError


class Wait:
    """Times are by `now()`."""

    def __init__(self, options: Options) -> None:
        self.started = now()
        self.limit = self.started + max(options.within, 0)  # such as the end of a call's deadline
        self.deadline = min(self.started + options.wait, self.limit)
        self.outage: StoreError | LockUsageError | None = None
        """The failure under which the hold's previous user has failed open."""
        self._extended_until = self.started

    def extend_for(self, grace: Grace, since: float) -> None:
        """Leave out of the wait what is left of `grace` from `since` on. Safe to repeat."""
        start = max(grace.began_at, since, self._extended_until)
        self._extended_until = max(start, grace.ends_at)
        deadline = self.deadline + self._extended_until - start
        self.deadline = min(max(deadline, grace.ends_at), self.limit)
