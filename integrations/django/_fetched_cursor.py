"""Keeps a writing statement's rows, so that it can be checked and committed before they are read.

SQLite won't commit an INSERT … RETURNING until its rows are fetched, and on MySQL the check would
discard the later results of a CALL.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any


class FetchedCursor:
    """Stands in for the driver's cursor inside Django's `wrapper`, until the next statement."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._cursor = wrapper, wrapper.cursor
        cursor = self._cursor
        self._results = [(cursor.description, iter(cursor.fetchall()), cursor.rowcount)]
        while hasattr(cursor, "nextset") and cursor.nextset():
            self._results.append((cursor.description, iter(cursor.fetchall()), cursor.rowcount))
        self.nextset()
        wrapper.cursor = self

    def nextset(self) -> bool | None:
        if not self._results:
            return None
        self.description, self._rows, self.rowcount = self._results.pop(0)
        return True

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int = 1) -> list[Any]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any] = self._rows
        return rows

    def __getattr__(self, name: str) -> Any:
        if name in ("execute", "executemany", "callproc", "close"):
            self._wrapper.cursor = self._cursor
        return getattr(self._cursor, name)
