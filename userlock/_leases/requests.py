"""The request that the caller is serving, as far as an adapter or a read-only guard has told."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from .._errors import LockUsageError
from .lease import Lease


class Interruption(BaseException):
    """Unwinds a view whose request has been refused, or is a repeat, in `lock_request`.

    It is no `Exception`, so that a framework's or a view's own error handling lets it pass.
    """


class Watch(Protocol):
    """Judges the writes of a request that has taken no lock."""

    is_asking: bool  # it is calling the application's `user` function

    def prepare(self) -> None:
        """Do now what may need the database, which is not to be had in the middle of a commit."""

    def before_commit(self, source: Hashable) -> None:
        """Raises if the commit must be refused."""

    def report(self) -> None:
        """Tell the listeners and the log, now that the request has ended."""


class Request:
    """`on_user` is given the `UserLock` and the user of a call to `lock_request`."""

    def __init__(self, is_new: bool, on_user: Callable[[Any, Any], object] | None) -> None:
        self.is_new = is_new  # it is no part of whatever its thread was doing before
        self.on_user = on_user
        self.leases: list[Lease] = []  # that its adapter has taken
        self.has_hold = False  # its adapter's, or any other
        self.watch: Watch | None = None
        self.is_interrupted = False  # until the adapter has caught the interruption
        self.is_unwinding = False  # the adapter is still there to catch one

    def before_write(self) -> None:
        if self.is_interrupted and self.is_unwinding:
            raise Interruption
        if self.is_interrupted:
            raise LockUsageError(
                "lock_request() has stopped this request, and something swallowed its "
                "interruption, so the request may not write"
            )
