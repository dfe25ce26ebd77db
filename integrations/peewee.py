"""Checked commits for peewee: `UserLock(url, database=Database(db))`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import peewee

from userlock import LockUsageError, User
from userlock.adapter import BaseDatabase, Transaction

from .dbapi._followed import Followed
from .dbapi._proxies import Connection

__all__ = ["Database"]

_ATTRIBUTE = "_userlock"
_KINDS: Any = (peewee.PostgresqlDatabase, peewee.MySQLDatabase, peewee.SqliteDatabase)


class Database(BaseDatabase):
    """Give it to `UserLock(database=...)`, and a commit that would lose an update is refused.

    Such a commit is rolled back and raises `LockLost`. `db` is peewee's database for PostgreSQL,
    MySQL or SQLite, pooled or not, or a `DatabaseProxy` for one. Anything else raises
    `LockUsageError`. Create the tables first, with `create_tables` or from `userlock schema`.
    """

    set_up = "call database.create_tables(), or run the statements that `userlock schema` prints"
    """How the tables are created, for the error that says that they are missing."""
    errors = (peewee.PeeweeException, ValueError)  # the latter when a pool is used up
    """peewee's errors."""

    def __init__(self, db: Any) -> None:
        self._db = db
        if isinstance(db, peewee.Proxy):
            self._db.attach_callback(lambda target: None if target is None else _hook(target))
        if (target := self._target()) is not None or not isinstance(db, peewee.Proxy):
            _hook(target)

    def create_tables(self) -> None:
        """Create userlock's tables, unless they exist."""
        with self._borrow_idle() as (transaction, connection):
            transaction.create_tables(connection)

    def prune(self) -> int:
        """Delete expired receipts, and versions that were not written for seven days.

        It works in small batches, so it can run beside live traffic, and returns how many rows it
        deleted. Missing tables raise `LockUsageError`.
        """
        with self._borrow_idle() as (transaction, connection):
            count: int = transaction.prune(connection, self.set_up)
            return count

    def locate(self, user: User) -> Any:
        """Return peewee's database. userlock calls this."""
        return self._target()

    @contextmanager
    def borrow(self, db: Any) -> Iterator[tuple[Transaction, Any]]:
        """Lend the caller's connection, opening it if need be. userlock calls this."""
        with db.connection_context() if db.is_closed() else nullcontext():
            with db.connection()._followed.lend() as lent:
                yield lent

    @contextmanager
    def borrow_spare(self, db: Any) -> Iterator[tuple[Transaction, Any]]:
        """Lend a second connection. userlock calls this."""
        with closing(_Followed(db, db._connect(), db._close)) as own, own.lend() as lent:
            yield lent

    def _borrow_idle(self) -> Any:
        db = self._target()
        return self.borrow_spare(db) if db.in_transaction() else self.borrow(db)

    def _target(self) -> Any:
        return self._db.obj if isinstance(self._db, peewee.Proxy) else self._db


class _Followed(Followed):
    def translate(self, error: BaseException) -> BaseException:
        try:
            vars(peewee)["__exception_wrapper__"].__exit__(type(error), error, error.__traceback__)
        except peewee.PeeweeException as translated:
            return translated
        return error


def _was_closed(connection: object) -> bool:
    return isinstance(connection, Connection) and connection._followed.is_closed


def _hook(db: Any) -> None:
    """Have peewee use a stand-in for each thread's connection, also for one that is open."""
    if not isinstance(db, _KINDS) or type(db).__name__ in ("SqliteQueueDatabase", "APSWDatabase"):
        raise LockUsageError(
            "Database needs peewee's database for PostgreSQL, MySQL or SQLite on a DB-API driver, "
            f"and got {type(db).__name__}"
        )
    if _ATTRIBUTE not in vars(db):
        real_close, real_connection = db._close, db.connection
        real_cursor, real_rollback = db.cursor, db.rollback

        def close(connection: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(connection, Connection):
                connection.close()
            else:
                real_close(connection, *args, **kwargs)

        def connection() -> Any:
            state = db._state
            # userlock closes a connection that an interruption has left with an unread reply.
            if _was_closed(state.conn) and not db.in_transaction():
                db.close()
                db.connect()
            if not isinstance(real_connection(), Connection):
                state.conn = Connection(_Followed(db, state.conn, real_close))
            return state.conn

        def cursor(*args: Any, **kwargs: Any) -> Any:
            if db.autoconnect or not db.is_closed():
                connection()
            return real_cursor(*args, **kwargs)

        def rollback() -> None:
            if not _was_closed(db._state.conn):
                real_rollback()

        vars(db).update(_close=close, connection=connection, cursor=cursor, rollback=rollback)
        vars(db)[_ATTRIBUTE] = True
