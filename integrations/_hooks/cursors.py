"""What the hooks on a DB-API cursor share."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

SENDING_METHODS = ("execute", "executemany", "executescript", "callproc")


def text_of(statement: Any, connection: Any) -> str:
    if isinstance(statement, str):
        return statement
    if hasattr(statement, "as_string"):  # psycopg's composed statements
        return str(statement.as_string(connection))
    if hasattr(statement, "strings"):  # a template string, whose values may be SQL too
        return "UPDATE" if statement.values else "".join(statement.strings)
    return statement.decode(errors="replace") if isinstance(statement, bytes) else str(statement)


def statement_of(method: str, args: Any, kwargs: Any, connection: Any) -> str:
    """The text that a cursor's method is about to send, or one of the same kind."""
    if method in ("callproc", "copy_from"):
        return "CALL p()" if method == "callproc" else "COPY t FROM STDIN"
    named = [kwargs[n] for n in ("query", "sql", "operation", "statement") if n in kwargs]
    return text_of([*args, *named, ""][0], connection)


def next_row(cursor: Any) -> Any:
    if (row := cursor.fetchone()) is None:
        raise StopIteration
    return row


class FetchedCursor:
    """Stands in for a cursor whose rows had to be read before its statement could be committed.

    SQLite won't commit an INSERT … RETURNING until its rows are fetched, and on MySQL the next
    statement would discard the later results of a CALL.
    """

    def __init__(self, cursor: Any) -> None:
        self.cursor = cursor
        self._results = [self._read()]
        while hasattr(cursor, "nextset") and cursor.nextset():
            self._results.append(self._read())
        self.nextset()

    def nextset(self) -> bool | None:
        if not self._results:
            return None
        self.description, self._rows, self.rowcount = self._results.pop(0)
        return True

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self._rows, self.cursor.arraysize if size is None else size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any] = self._rows
        return rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cursor, name)

    def _read(self) -> tuple[Any, Iterator[Any], int]:
        description = self.cursor.description
        rows = self.cursor.fetchall() if description else ()
        return description, iter(rows), self.cursor.rowcount


def fetched(cursor: Any, dialect: str) -> Any:
    """The cursor to read from. PostgreSQL's drivers have the rows in memory already."""
    return FetchedCursor(cursor) if dialect != "postgresql" and cursor.description else cursor


def unfetched(cursor: Any) -> Any:
    """The driver's own cursor, for the next statement."""
    return cursor.cursor if isinstance(cursor, FetchedCursor) else cursor
