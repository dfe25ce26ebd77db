"""What is kept for a connection on which psycopg 3 prepares statements, to make them cheap."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

_ATTRIBUTE = "_userlock_prepared"
_MOST_CURSORS = 16


class Prepared:
    def __init__(self) -> None:
        self._cursors: dict[str, tuple[Any, str]] = {}
        self.has_deferrable = False  # whether its database has any deferrable constraint
        self.catalog_read_at = -inf

    def query(
        self, statement: str, values: Sequence[object], new_cursor: Callable[[], Any]
    ) -> Sequence[Any]:
        """Each statement keeps its cursor, which remembers how to convert its values and rows."""
        if (kept := self._cursors.get(statement)) is None:
            if len(self._cursors) >= _MOST_CURSORS:
                self._cursors.clear()
            kept = new_cursor(), statement.replace("?", "%s")
            self._cursors[statement] = kept
        cursor, text = kept
        rows: Sequence[Any] = cursor.execute(text, values).fetchall()
        return rows


def prepared_on(connection: Any) -> Prepared | None:
    """None if preparing is turned off, as in Django or for PgBouncer."""
    if connection.prepare_threshold is None:
        return None
    attributes = vars(connection)  # so that it lasts exactly as long as the connection
    prepared: Prepared = attributes.get(_ATTRIBUTE) or Prepared()
    attributes[_ATTRIBUTE] = prepared
    return prepared
