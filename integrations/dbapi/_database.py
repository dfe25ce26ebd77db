"""Where connections come from, and the upkeep of the tables."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from userlock import LockUsageError, User
from userlock.adapter import BaseDatabase, Transaction

from ._followed import Followed
from ._proxies import Connection


class Database(BaseDatabase):
    """Give it to `UserLock(database=...)`, and open your connections with its `connect`.

    `connect()` opens a connection of psycopg 2 or 3, pg8000, PyMySQL, mysqlclient,
    mysql-connector or sqlite3. If it takes one from a pool, `release(connection)` must put it back.
    Create the tables first, with `create_tables` or from `userlock schema`.
    """

    set_up = "call database.create_tables(), or run the statements that `userlock schema` prints"
    """How the tables are created, for the error that says that they are missing."""

    def __init__(
        self, connect: Callable[[], Any], *, release: Callable[[Any], object] | None = None
    ) -> None:
        # A connection of sqlite3 is callable too.
        if not callable(connect) or hasattr(connect, "cursor"):
            raise LockUsageError(
                "Database needs a function that opens a connection, such as "
                f"lambda: sqlite3.connect(path), and got {type(connect).__name__}"
            )
        if release is not None and not callable(release):
            raise LockUsageError(f"release must be a function, not {type(release).__name__}")
        self._connect = connect
        self._release = release

    def connect(self) -> Any:
        """Return a connection whose commits are checked. It behaves as the driver's own does.

        Closing it rolls back what is not committed, and gives the connection to `release`.
        """
        followed = Followed(self, self._connect(), self._release)
        followed.spare = partial(self.borrow, self)
        return Connection(followed)

    def create_tables(self) -> None:
        """Create userlock's tables, unless they exist."""
        with self.borrow(self) as (transaction, connection):
            transaction.create_tables(connection)

    def prune(self) -> int:
        """Delete expired receipts, and versions that were not written for seven days.

        It works in small batches, so it can run beside live traffic, and returns how many rows it
        deleted. Missing tables raise `LockUsageError`.
        """
        with self.borrow(self) as (transaction, connection):
            return transaction.prune(connection, self.set_up)

    def locate(self, user: User) -> "Database":
        """Return itself, as it has all the users. userlock calls this."""
        return self

    @contextmanager
    def borrow(self, location: Any) -> Iterator[tuple[Transaction, Any]]:
        """Lend a new connection. userlock calls this."""
        with closing(Followed(self, self._connect(), self._release)) as own, own.lend() as lent:
            yield lent
