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
    def borrow(
        self, user: User, *, to_write: bool
    ) -> AbstractContextManager[tuple[Any, Any, bool]]:
        """A connection to the user's database, for reading or writing a receipt.

        It gives a `Transaction`, the driver's connection, and whether that transaction is the
        caller's own, which the caller will commit or roll back. If it is not, a write commits it.
        """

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
