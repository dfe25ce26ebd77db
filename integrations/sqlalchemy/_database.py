"""Which engine has a user's data, and the upkeep of its tables."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from sqlalchemy import Engine, MetaData
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import scoped_session, sessionmaker
from sqlalchemy.schema import CreateTable

from userlock import LockUsageError, User
from userlock.adapter import BaseDatabase, Transaction

from . import _hooks, _in_use, _sessions, _tables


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

    def __init__(self, engine: Engine | Callable[[User], Engine]) -> None:
        self._engine = engine if _is_function(engine) else _checked(engine)
        if isinstance(engine, Engine):
            _hooks.note_given(engine)
        _hooks.install()
        _sessions.install()

    def create_tables(self, engine: Engine | None = None) -> None:
        """Create userlock's tables in `engine`, unless they exist.

        If the `Database` chooses its engine by user, call this for each engine. Leaving `engine`
        out then raises `LockUsageError`.
        """
        engine = self._or_the_only(engine)
        for table in self.metadata.sorted_tables:
            try:
                table.create(engine, checkfirst=True)
            except DBAPIError:  # another process may be creating it just now
                with engine.begin() as connection:
                    connection.execute(CreateTable(table, if_not_exists=True))

    def prune(self, engine: Engine | None = None) -> int:
        """Delete expired receipts, and versions that were not written for seven days.

        It works in small batches, so it can run beside live traffic, and returns how many rows it
        deleted. `engine` is as for `create_tables`. Missing tables raise `LockUsageError`.
        """
        with self._or_the_only(engine).connect() as connection, _hooks.driver_of(connection) as raw:
            return _hooks.new_transaction(connection).prune(raw, self.set_up)

    def locate(self, user: User) -> Engine:
        """Return the engine that has this user's data. userlock calls this."""
        return _checked(self._engine(user)) if callable(self._engine) else self._engine

    def source_of(self, engine: Engine) -> Hashable:
        """Return what stands for that engine. userlock calls this."""
        # The dialect, since the copies that execution_options() makes of an engine share it.
        return engine.dialect

    def borrow(self, engine: Engine) -> AbstractContextManager[tuple[Transaction, Any]]:
        """Lend the caller's newest open connection, or one from the pool. userlock calls this."""
        return _in_use.using(engine, next(reversed(_in_use.connections_to(engine)), None))

    @contextmanager
    def borrow_for_answer(
        self, engine: Engine, *, has_committed: bool
    ) -> Iterator[tuple[Transaction, Any, bool]]:
        """Lend the connection on which a request's answer is kept. userlock calls this."""
        connection, is_open = _in_use.for_answer(engine, has_committed=has_committed)
        with _in_use.using(engine, connection) as (transaction, raw):
            yield transaction, raw, is_open

    def expect_flushes(self, engine: Engine) -> None:
        """Note the unsaved changes of the caller's sessions. userlock calls this."""
        _in_use.expect_flushes(engine)

    def drop_stale(self, users: Iterable[User]) -> None:
        """Expire what the caller's sessions have loaded. Adapters call this before they wait."""
        _sessions.drop_stale({self.locate(user).dialect for user in users})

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
    return engine
