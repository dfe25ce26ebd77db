"""The one wait that all the users of a hold share."""

from .._errors import LockUsageError
from .._options import Options
from .._runtime.clock import now
from .._stores.base import StoreError


class Wait:
    """Times are by `now()`."""

    def __init__(self, options: Options) -> None:
        self.started = now()
        self.limit = self.started + max(options.within, 0)  # such as the end of a call's deadline
        self.deadline = min(self.started + options.wait, self.limit)
        self.outage: StoreError | LockUsageError | None = None
        """The failure under which the hold's previous user has failed open."""
