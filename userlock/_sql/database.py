"""What `UserLock(database=...)` takes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from .._acquisition.acquisition import Acquisition
from .._acquisition.reporter import Reporter
from .._errors import UserLockError
from .._user import User
from .connection import connections_of_caller
from .dialects import is_database_error
from .tables import TABLES
from .transaction import Transaction
from .versions import Versions


class BaseDatabase(ABC):
    """The base of what `UserLock(database=...)` takes. Subclass it for another SQL library.

    The subclass says which database has a user's data, and lends its connections. The library's
    hooks must also give each connection a `BaseConnection`.
    """

    tables: ClassVar = TABLES
    """The columns of userlock's tables, by table. Each is a name and a type.

    A "digest" is CHAR(64), a "number" is BIGINT, and only "bytes" may be NULL. `id` is the key.
    """
    set_up = "create userlock's tables"
    """How the tables are created, for the error that says that they are missing."""
    errors: ClassVar[tuple[type[Exception], ...]] = ()
    """The library's errors, if they do not derive from a class named `Error`, as a driver's do."""

    @abstractmethod
    def locate(self, user: User) -> Any:
        """Return the database that has this user's data, such as an engine or an alias.

        It is called as a hold begins. The other methods get its result as `location`, also after
        the framework has left the request's context.
        """

    def source_of(self, location: Any) -> Hashable:
        """Return the name by which that database's connections know it."""
        source: Hashable = location
        return source

    @abstractmethod
    def borrow(self, location: Any) -> AbstractContextManager[tuple[Transaction, Any]]:
        """Lend a `Transaction` and the driver's connection, for a caller that has none in use."""

    def borrow_spare(self, location: Any) -> AbstractContextManager[tuple[Transaction, Any]]:
        """Lend the same for a connection that is not the caller's, if `borrow` may lend that."""
        return self.borrow(location)

    def _lend_any(self, location: Any) -> AbstractContextManager[tuple[Transaction, Any]]:
        """The caller's own connection if it has one, as the pool may have no other."""
        own = connections_of_caller(self.source_of(location))
        usable = [each for each in own if each._is_usable()]
        return usable[-1].lend() if usable else self.borrow(location)

    def _lend_idle(self, location: Any) -> AbstractContextManager[tuple[Transaction, Any]]:
        """A connection on which a commit of ours takes nothing of the caller's along."""
        own = connections_of_caller(self.source_of(location))
        for connection in reversed(own):
            if connection._restart() or connection.is_under_test():
                return connection.lend()
        return self.borrow_spare(location) if own else self.borrow(location)

    def _is_own_error(self, error: BaseException) -> bool:
        """If not, it is the caller's own, as from a timeout, and must not be swallowed."""
        return is_database_error(error) or isinstance(error, (UserLockError, *self.errors))

    def _versions_for(self, acquisition: Acquisition, user: User, reporter: Reporter) -> Versions:
        """Nested holds share these, so that an inner hold's commit is also the outer's own."""
        source = self.source_of(location := self.locate(user))
        if source not in acquisition.versions:
            new = Versions(acquisition, reporter, location, source, self)
            acquisition.versions[source] = new
        versions: Versions = acquisition.versions[source]
        return versions
