"""What `UserLock(database=...)` takes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from .._acquisition.acquisition import Acquisition
from .._acquisition.reporter import Reporter
from .._user import User
from .versions import Versions


class BaseDatabase(ABC):
    """The base of each SQL library's `Database`. Its hooks drive a `Transaction`."""

    set_up = "create userlock's tables"
    """How the tables are created, for the error that says that they are missing."""

    @abstractmethod
    def source_of(self, user: User) -> Hashable:
        """Names the database that has this user's data, as its `Transaction`s name it."""

    @abstractmethod
    def borrow(self, user: User) -> AbstractContextManager[tuple[Any, Any]]:
        """A `Transaction` and the driver's connection, for reading a receipt.

        They should be the caller's own if it has a connection open, as the pool may have no other.
        """

    @abstractmethod
    def borrow_for_answer(
        self, user: User, *, has_committed: bool
    ) -> AbstractContextManager[tuple[Any, Any, bool]]:
        """Likewise for keeping an answer, and whether the handler's transaction is still open.

        If it is, it must be that one. If not, the answer is committed on the connection at once.
        """

    def expect_flushes(self, user: User) -> None:  # noqa: B027  (a library may write at once)
        """A handler is over. Call `expect_write` on each transaction that has unsaved changes."""

    def drop_stale(self, users: Iterable[User]) -> None:  # noqa: B027  (a library may cache nothing)
        """Forget what the caller has read from their databases, as it is about to wait for them."""

    def _versions_for(
        self, acquisition: Acquisition, reporter: Reporter, source: Hashable
    ) -> Versions:
        """Nested blocks share these, so that an inner block's commit is also the outer's own."""
        if source not in acquisition.versions:
            acquisition.versions[source] = Versions(acquisition, reporter, source, self.set_up)
        versions: Versions = acquisition.versions[source]
        return versions
