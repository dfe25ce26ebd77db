"""A DB-API connection, and what differs between databases and their drivers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._errors import LockUsageError
from .prepared import prepared_on


class Dialect(NamedTuple):
    name: str
    now: str  # the database's own clock, in whole seconds since 1970


# EXTRACT would compute in NUMERIC, which is slower.
POSTGRESQL = Dialect("postgresql", "CAST(date_part('epoch', clock_timestamp()) AS BIGINT)")
MYSQL = Dialect("mysql", "UNIX_TIMESTAMP()")
SQLITE = Dialect("sqlite", "CAST(strftime('%s', 'now') AS INTEGER)")

DIALECTS = {"postgresql": POSTGRESQL, "mysql": MYSQL, "mariadb": MYSQL, "sqlite": SQLITE}


def dialect_named(name: str) -> Dialect:
    if name not in DIALECTS:
        raise LockUsageError(f"checked commits need PostgreSQL, MySQL or SQLite, not {name!r}")
    return DIALECTS[name]


class Driver:
    """Runs userlock's own statements, whose placeholder is `?`, below any framework."""

    def __init__(self, connection: Any, dialect: str, paramstyle: str) -> None:
        self.connection = connection
        self.dialect = dialect_named(dialect)
        self._placeholder = "?" if paramstyle == "qmark" else "%s"
        self.prepared = prepared_on(connection) if self.dialect is POSTGRESQL else None

    def query(self, statement: str, values: Sequence[object] = ()) -> Sequence[Any]:
        """Returns its rows."""
        cursor = self._execute(statement, values)
        rows: Sequence[Any] = cursor.fetchall()
        cursor.close()
        return rows

    def query_often(self, statement: str, values: Sequence[object]) -> Sequence[Any]:
        """Like `query`, for one that every request sends. Its rows may stay in memory."""
        return (self.prepared or self).query(statement, values)

    def change(self, statement: str, values: Sequence[object] = ()) -> int:
        """Returns how many rows it matched."""
        cursor = self._execute(statement, values)
        count: int = cursor.rowcount
        cursor.close()
        return count

    def query_after(self, command: str, statement: str) -> Sequence[Any]:
        """Send PostgreSQL a command and a query in one round trip. Neither can have parameters."""
        cursor = self.connection.cursor()
        if hasattr(self.connection, "prepare_threshold"):  # psycopg 3
            # This text never repeats. Counted, it would push the application's own statements out
            # of psycopg's list of those to prepare.
            cursor.execute(f"{command}; {statement}", prepare=False)
            cursor.nextset()
        else:
            cursor.execute(f"{command}; {statement}")
        rows: Sequence[Any] = cursor.fetchall()
        cursor.close()
        return rows

    def query_apart(
        self, statement: str, values: Sequence[object] = (), *, is_often: bool = False
    ) -> Sequence[Any]:
        """Read on an idle connection, and leave it idle.

        Inside the handler's transaction, the read would fix its snapshot before it has taken its
        row locks, and on SQLite would make its first write fail if anyone else has written.
        """
        connection, query = self.connection, self.query_often if is_often else self.query
        if self.is_autocommit():
            return query(statement, values)
        if (
            self.dialect is MYSQL
            and self.is_in_transaction() is None
            and not self._mysql_says_idle()
        ):
            return query(statement, values)  # a commit would take somebody's work along
        if self.dialect is not POSTGRESQL:
            try:
                return query(statement, values)
            finally:
                with suppress(Exception):  # a broken connection shows in the next statement
                    connection.commit()
        try:
            connection.autocommit = True  # which saves two round trips, for BEGIN and COMMIT
            return query(statement, values)
        finally:
            try:
                connection.autocommit = False
            except Exception:  # it is broken or in mid-query, and must not be used like this
                connection.close()

    def commit(self) -> None:
        if self.is_autocommit():  # a BEGIN statement began it, so the driver may not know of it
            self.change("COMMIT")
        else:
            self.connection.commit()

    def roll_back(self) -> None:
        """For after a failure. If this fails too, closing has the same effect."""
        try:
            self.connection.rollback()
            # The driver may not know of a transaction that a BEGIN statement began.
            if self.is_autocommit() and self.is_in_transaction() is not False:
                self.change("ROLLBACK")
        except Exception:
            with suppress(Exception):
                self.connection.close()

    def is_autocommit(self) -> bool:
        connection = self.connection
        if self.dialect is SQLITE:
            setting = getattr(connection, "autocommit", None)  # since Python 3.12
            return setting if isinstance(setting, bool) else connection.isolation_level is None
        if self.dialect is MYSQL and hasattr(connection, "get_autocommit"):
            return bool(connection.get_autocommit())
        return bool(connection.autocommit)

    def is_in_transaction(self) -> bool | None:
        """None if the driver can't tell."""
        connection = self.connection
        if self.dialect is SQLITE:  # with autocommit=False, it opens one after each commit
            return connection.in_transaction and getattr(connection, "autocommit", 1) is not False
        if self.dialect is MYSQL:
            status = getattr(connection, "server_status", None)
            return None if status is None else bool(status & 1)
        status = getattr(getattr(connection, "info", None), "transaction_status", None)
        return None if status is None else bool(status)

    def _mysql_says_idle(self) -> bool:
        """For a driver that can't tell. MySQL refuses this statement inside a transaction."""
        try:
            self.change("SET TRANSACTION READ ONLY")  # for the next one only, which is our read
        except Exception as error:
            if _code_of(error) != 1568:
                raise
            return False
        return True

    def _execute(self, statement: str, values: Sequence[object]) -> Any:
        cursor = self.connection.cursor()
        cursor.execute(statement.replace("?", self._placeholder), tuple(values))
        return cursor


def is_missing_table(error: Exception) -> bool:
    return _code_of(error) in ("42P01", 1146) or str(error).startswith("no such table: userlock_")


def is_snapshot_too_old(error: Exception) -> bool:
    """The row was changed after the transaction's snapshot, says PostgreSQL or MariaDB."""
    return _code_of(error) in ("40001", 1020)


def _code_of(error: Exception) -> object:
    """MySQL's drivers give its error number, and PostgreSQL's the SQLSTATE."""
    first = error.args[0] if error.args else None
    if isinstance(first, int):
        return first
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
