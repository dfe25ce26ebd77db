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
    """The base of what `UserLock(database=...)` takes. Subclass it for another SQL library.

    The subclass says which database has a user's data, and lends its connections. The library's
    hooks must also report each transaction to a `Transaction`.
    """

    set_up = "create userlock's tables"
    """How the tables are created, for the error that says that they are missing."""

    @abstractmethod
    def locate(self, user: User) -> Any:
        """Return the database that has this user's data, such as an engine or an alias.

        It is called as a hold begins. The other methods get its result as `location`, also after
        the framework has left the request's context.
        """

    def source_of(self, location: Any) -> Hashable:
        """Return the name by which that database's `Transaction`s know it."""
        source: Hashable = location
        return source

    @abstractmethod
    def borrow(self, location: Any) -> AbstractContextManager[tuple[Any, Any]]:
        """Lend a `Transaction` and the driver's connection to the user's database, for a read.

        They should be the caller's own if it has a connection open, as the pool may have no other.
        """

    @abstractmethod
    def borrow_for_answer(
        self, location: Any, *, has_committed: bool
    ) -> AbstractContextManager[tuple[Any, Any, bool]]:
        """Lend what `borrow` does, for keeping the answer of a request that has a key.

        The third value says whether the handler's transaction is still open. If so, the other two
        must be that transaction's. If not, the answer is committed on the connection at once.
        `has_committed` says whether the handler has committed a write, or has tried to.
        """

    def expect_flushes(self, location: Any) -> None:  # noqa: B027  (a library may write at once)
        """After a handler, call `expect_write` on each transaction that has unsaved changes."""

    def drop_stale(self, users: Iterable[User]) -> None:  # noqa: B027  (a library may cache nothing)
        """Forget what the caller has read from these users' databases, before it waits for them."""

    def _versions_for(self, acquisition: Acquisition, user: User, reporter: Reporter) -> Versions:
        """Nested blocks share these, so that an inner block's commit is also the outer's own."""
        source = self.source_of(location := self.locate(user))
        if source not in acquisition.versions:
            new = Versions(acquisition, reporter, location, source, self.set_up)
            acquisition.versions[source] = new
        versions: Versions = acquisition.versions[source]
        return versions
