"""Which engine has a user's data, and the upkeep of its tables."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from weakref import WeakSet

from sqlalchemy import URL, Connection, Dialect, Engine, MetaData, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import scoped_session, sessionmaker

from userlock import LockUsageError, User
from userlock.adapter import BaseDatabase, Transaction

from .._hooks import sqlalchemy_orm  # noqa: F401  (without the hooks, nothing would be checked)
from .._hooks.sqlalchemy_engine import follow
from . import _tables

_given_urls: set[URL] = set()
_seen: WeakSet[Dialect] = WeakSet()  # the engines that were given to a Database, or have committed


class Database(BaseDatabase):
    """Give it to `UserLock(database=...)`, and a commit that would lose an update is refused.

    Such a commit is rolled back and raises `LockLost`. `engine` has the users' data, or is a
    function from a `User` to the engine that has it. It must be for PostgreSQL, MySQL, MariaDB or
    SQLite, and anything else raises `LockUsageError`. Create the tables first, with `create_tables`
    or from `metadata`.
    """

    metadata: ClassVar[MetaData] = _tables.metadata
    """userlock's tables, for Alembic's `target_metadata`."""

    set_up = "call database.create_tables(engine), or add Database.metadata to your migrations"
    """How the tables are created, for the error that says that they are missing."""

    errors = (SQLAlchemyError,)
    """SQLAlchemy's errors."""

    def __init__(self, engine: Engine | Callable[[User], Engine]) -> None:
        self._engine = engine if _is_function(engine) else _checked(engine)
        if isinstance(engine, Engine):
            _seen.add(engine.dialect)
            _given_urls.add(engine.url)

    def create_tables(self, engine: Engine | None = None) -> None:
        """Create userlock's tables in `engine`, unless they exist.

        If the `Database` chooses its engine by user, call this for each engine. Leaving `engine`
        out then raises `LockUsageError`.
        """
        with self.borrow(self._or_the_only(engine)) as (transaction, connection):
            transaction.create_tables(connection)

    def prune(self, engine: Engine | None = None) -> int:
        """Delete expired receipts, and versions that were not written for seven days.

        It works in small batches, so it can run beside live traffic, and returns how many rows it
        deleted. `engine` is as for `create_tables`. Missing tables raise `LockUsageError`.
        """
        with self.borrow(self._or_the_only(engine)) as (transaction, connection):
            return transaction.prune(connection, self.set_up)

    def locate(self, user: User) -> Engine:
        """Return the engine that has this user's data. userlock calls this."""
        return _checked(self._engine(user)) if callable(self._engine) else self._engine

    def source_of(self, engine: Engine) -> Hashable:
        """Return what stands for that engine. userlock calls this."""
        # The dialect, since the copies that execution_options() makes of an engine share it.
        return engine.dialect

    @contextmanager
    def borrow(self, engine: Engine) -> Iterator[tuple[Transaction, Any]]:
        """Lend a connection from the engine's pool. userlock calls this."""
        with engine.connect() as connection, follow(connection).lend() as lent:
            yield lent

    def _or_the_only(self, engine: Engine | None) -> Engine:
        if engine is None and callable(self._engine):
            raise LockUsageError("this Database chooses its engine by user, so name the engine")
        return _checked(self._engine if engine is None else engine)


def _is_function(given: object) -> bool:
    return callable(given) and not isinstance(given, sessionmaker | scoped_session)


def _checked(engine: object) -> Engine:
    if not isinstance(engine, Engine):
        raise LockUsageError(
            "Database needs an Engine, or a function from a User to one, "
            f"and got {type(engine).__name__}"
        )
    if engine.dialect.name not in ("postgresql", "mysql", "mariadb", "sqlite"):
        raise LockUsageError(
            f"checked commits need PostgreSQL, MySQL or SQLite, not {engine.dialect.name!r}"
        )
    if engine.dialect.is_async:
        raise LockUsageError("checked commits need a blocking driver, and this engine is async")
    return engine


@event.listens_for(Engine, "commit")
def _warn_of_second_engine(connection: Connection) -> None:
    """All seems to work if `Database` has one engine and the handlers use another."""
    if connection.dialect not in _seen:
        _seen.add(connection.dialect)
        url = connection.engine.url
        if url.database not in (None, "", ":memory:") and url in _given_urls:
            logging.getLogger("userlock").warning(
                "a second engine commits to %s, and its commits are not checked; "
                "give Database the engine that your handlers use",
                url.database,
            )
