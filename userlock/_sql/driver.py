"""A DB-API connection, and what differs between the drivers."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from .dialects import MYSQL, POSTGRESQL, SQLITE, Dialect, code_of, is_database_error
from .prepared import Prepared, prepared_on

T = TypeVar("T")

_DIALECT_OF_DRIVER = {
    "psycopg": POSTGRESQL,
    "psycopg2": POSTGRESQL,
    "pg8000": POSTGRESQL,
    "pymysql": MYSQL,
    "MySQLdb": MYSQL,
    "mysql": MYSQL,  # mysql-connector
    "sqlite3": SQLITE,
}
_IDLE, _IN_TRANSACTION = 0, 2  # two of libpq's statuses


@cache
def _driver_named_by(kind: type) -> str:
    packages = [each.__module__.partition(".")[0] for each in kind.__mro__]
    return next((each for each in packages if each in _DIALECT_OF_DRIVER), "")


def dialect_of(connection: Any) -> Dialect | None:
    """None if its driver is not known."""
    return _DIALECT_OF_DRIVER.get(_driver_named_by(connection.__class__))


class Driver:
    """Runs userlock's own statements, whose placeholder is `?`, below any framework."""

    def __init__(self, connection: Any, dialect: Dialect, paramstyle: str) -> None:
        self.connection = connection
        self.dialect = dialect
        self.was_closed = False  # by this object, so the library must open another
        self.has_set_autocommit = False  # a statement has, of which the driver may not know
        self._name = _driver_named_by(connection.__class__)  # type() would see a tracer's proxy
        self._placeholder = "?" if paramstyle == "qmark" else "%s"

    @property
    def prepared(self) -> Prepared | None:
        is_usable = self._name == "psycopg" and not self.is_in_pipeline()
        return prepared_on(self.connection) if is_usable else None

    def query(self, statement: str, values: Sequence[object] = ()) -> Sequence[Any]:
        """Returns its rows."""
        return self._execute(statement, values, _rows_of)

    def query_often(self, statement: str, values: Sequence[object]) -> Sequence[Any]:
        """Like `query`, for one that every request sends. Its rows may stay in memory."""
        if (prepared := self.prepared) is None:
            return self.query(statement, values)
        return self._talk(lambda: prepared.query(statement, values, self._cursor))

    def change(self, statement: str, values: Sequence[object] = ()) -> None:
        self._execute(statement, values, lambda _: None)

    def count(self, statement: str, values: Sequence[object]) -> int:
        """Run a write, and return how many rows it matched. MySQL may leave out unchanged ones."""
        if self.dialect is POSTGRESQL:  # psycopg's pipeline has no count until its next sync
            return len(self.query(f"{statement} RETURNING 1", values))
        count: int = self._execute(statement, values, lambda cursor: cursor.rowcount)
        return count

    def query_after(self, command: str, statement: str) -> Sequence[Any]:
        """Send PostgreSQL a command and a query, if possible in one round trip. No parameters."""
        if self._name == "psycopg2":
            return self.query(f"{command}; {statement}")
        if self._name != "psycopg" or self.is_in_pipeline():
            self.change(command)
            return self.query(statement)

        def send_both() -> Sequence[Any]:
            with self._cursor() as cursor:
                # This text never repeats. Counted, it would push the application's own statements
                # out of psycopg's list of those to prepare.
                cursor.execute(f"{command}; {statement}", prepare=False)
                cursor.nextset()
                return _rows_of(cursor)

        return self._talk(send_both)

    def query_apart(
        self, statement: str, values: Sequence[object] = (), *, is_often: bool = False
    ) -> Sequence[Any]:
        """Read on an idle connection, and leave it idle.

        Inside the handler's transaction, the read would fix its snapshot before it has taken its
        row locks, and on SQLite would make its first write fail if anyone else has written.
        """
        return self.apart(partial(self.query_often if is_often else self.query, statement, values))

    def apart(self, send: Callable[[], T]) -> T:
        """Commit what `send` sends on an idle connection. Each statement may commit by itself."""
        connection = self.connection
        if self.is_autocommit():
            return send()
        if self.is_in_pipeline():  # in which autocommit can't be turned on
            was_idle, result = connection.info.transaction_status == _IDLE, send()
            if was_idle:  # or psycopg would take the handler's transaction() for a savepoint
                self._talk(connection.commit)
            return result
        is_unknown = self.dialect is MYSQL and self.is_in_transaction() is None
        if is_unknown and not self.is_idle_on_mysql():
            return send()  # a commit would take somebody's work along
        try:
            if self._can_skip_begin():
                connection.autocommit = True  # which saves two round trips, for BEGIN and COMMIT
            result = send()
            self._end_apart(connection.commit)
        except BaseException:  # not `finally`: the interruption may have hit _end_apart itself
            try:
                self._end_apart(connection.rollback)
            except Exception:
                self.close()
            raise
        return result

    def begin(self) -> None:
        """Open a transaction, unless the next write would."""
        if self.dialect is SQLITE:
            if not self.connection.in_transaction:
                self.change(f"BEGIN {self.connection.isolation_level or ''}")
        elif self.is_autocommit():
            self.change("BEGIN")

    def commit(self) -> None:
        if not self.is_autocommit():
            self._talk(self.connection.commit)
        elif self.is_in_transaction() is not False:  # the driver may not know of a BEGIN statement
            self.change("COMMIT")

    def roll_back(self) -> None:
        """For after a failure. If this fails too, closing has the same effect."""
        try:
            # Inside its transaction() block, psycopg refuses the method but takes the statement.
            if not self.is_autocommit() and not getattr(self.connection, "_num_transactions", 0):
                self._talk(self.connection.rollback)
            elif self.is_in_transaction() is not False:
                self.change("ROLLBACK")
        except Exception as error:
            self.close()
            if not is_database_error(error) and not isinstance(error, AttributeError):
                raise

    def close(self) -> None:
        self.was_closed = True
        with suppress(Exception):
            self.connection.close()

    def is_autocommit(self) -> bool:
        """Whether the connection is set so. A BEGIN statement may have opened a transaction."""
        connection = self.connection
        if self.dialect is SQLITE:
            setting = getattr(connection, "autocommit", None)  # since Python 3.12
            return setting if isinstance(setting, bool) else connection.isolation_level is None
        if self._name == "mysql" and not self.has_set_autocommit:
            return bool(connection._autocommit)  # its public property asks the server each time
        if hasattr(connection, "get_autocommit"):
            return bool(connection.get_autocommit())
        return getattr(connection, "autocommit", False) is True

    def is_in_transaction(self) -> bool | None:
        """None if the driver can't tell."""
        connection = self.connection
        if self.dialect is SQLITE:  # with autocommit=False, it opens one after each commit
            return connection.in_transaction and getattr(connection, "autocommit", 1) is not False
        if self._name == "pymysql":
            return bool(connection.server_status & 1)
        if self._name == "mysql":
            return bool(connection.in_transaction)
        if self._name in ("psycopg", "psycopg2") and not self.is_in_pipeline():
            return bool(connection.info.transaction_status)
        return None

    def is_usable(self) -> bool:
        """False if PostgreSQL would refuse a further statement, as after an error."""
        if self._name not in ("psycopg", "psycopg2"):
            return True
        return self.connection.info.transaction_status in (_IDLE, _IN_TRANSACTION)

    def is_set_read_only(self) -> bool:
        return bool(getattr(self.connection, "read_only", getattr(self.connection, "readonly", 0)))

    def is_in_pipeline(self) -> bool:
        return self._name == "psycopg" and bool(self.connection.pgconn.pipeline_status)

    def is_idle_on_mysql(self) -> bool:
        """For a driver that can't tell. MySQL refuses this statement inside a transaction."""
        try:
            self.change("SET TRANSACTION READ WRITE")
        except Exception as error:
            if code_of(error) not in (1568, 2014):  # the latter while a CALL's rows are unread
                raise
            return False
        return True

    def _can_skip_begin(self) -> bool:
        # pg8000 sends a statement in parts, which PgBouncer keeps together only in a transaction.
        return self._name in ("psycopg", "psycopg2")

    def _end_apart(self, end: Callable[[], object]) -> None:
        # Inside a `with` block, psycopg2 begins a transaction even in autocommit.
        if not self._can_skip_begin() or self.is_in_transaction():
            self._talk(end)
        if self._can_skip_begin():
            self.connection.autocommit = False

    def _cursor(self) -> Any:
        """One that gives tuples, whatever kind the application has made its default."""
        connection, name = self.connection, self._name
        if name == "psycopg":
            module = sys.modules[name]
            is_raw = connection.cursor_factory.__name__ == "RawCursor"  # its placeholder is $1
            make = (lambda **how: module.Cursor(connection, **how)) if is_raw else connection.cursor
            return make(row_factory=module.rows.tuple_row)
        if name == "psycopg2":
            return connection.cursor(cursor_factory=sys.modules[name].extensions.cursor)
        if name in ("pymysql", "MySQLdb"):
            return connection.cursor(sys.modules[f"{name}.cursors"].Cursor)
        if name == "mysql":
            return connection.cursor(buffered=True, raw=False)
        cursor = connection.cursor()
        if self.dialect is SQLITE:
            cursor.row_factory = None
        return cursor

    def _execute(self, statement: str, values: Sequence[object], read: Callable[[Any], T]) -> T:
        def send() -> T:
            cursor = self._cursor()
            cursor.execute(statement.replace("?", self._placeholder), tuple(values))
            result = read(cursor)
            cursor.close()
            return result

        return self._talk(send)

    def _talk(self, exchange: Callable[[], T]) -> T:
        try:
            return exchange()
        except BaseException as error:
            # An interruption may have left a reply unread, which the next statement would get.
            if self.dialect is not SQLITE and not is_database_error(error):
                self.close()
            raise


def text_of(value: str | bytes | bytearray) -> str:
    """A driver can be set to give text as bytes."""
    return value if isinstance(value, str) else value.decode()


def _rows_of(cursor: Any) -> Sequence[Any]:
    rows: Sequence[Any] = cursor.fetchall()
    return rows
