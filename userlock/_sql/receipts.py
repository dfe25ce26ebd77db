"""The table `userlock_receipts`: which run has committed for a key, and what it answered.

A receipt may have a second row of the same run, for the details of its request. They can't go into
the first row's `payload`, which the release 0.2 compares as a whole.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import ceil
from typing import Any, NamedTuple

from .dialects import MYSQL, code_of
from .driver import Driver, text_of
from .versions import new_version, row_id

_DUPLICATE_KEY = 1062


class Row(NamedTuple):
    run: int
    payload: str
    answer: bytes | None
    expires_at: int
    is_expired: bool


class Found(NamedTuple):
    """A receipt that has not expired."""

    row: Row
    details: Mapping[str, Any]  # empty if its run stored none


def details_id(receipt_id: str) -> str:
    return row_id(receipt_id, "details")


def read(driver: Driver, receipt_ids: Sequence[str], *, apart: bool) -> dict[str, Row]:
    """The rows of these receipts, by id."""
    ids = [*receipt_ids, *map(details_id, receipt_ids)]
    statement = (
        f"SELECT id, run, payload, answer, expires_at, expires_at <= {driver.dialect.now} "
        f"FROM userlock_receipts WHERE id IN ({', '.join('?' * len(ids))})"
    )
    rows = (driver.query_apart if apart else driver.query)(statement, ids)
    return {
        text_of(each): Row(int(run), text_of(payload), _bytes_of(answer), int(end), bool(int(over)))
        for each, run, payload, answer, end, over in rows
    }


def found_in(rows: Mapping[str, Row], receipt_id: str) -> Found | None:
    if (row := rows.get(receipt_id)) is None or row.is_expired:
        return None
    details: dict[str, Any] = {}
    # An earlier run's second row stays behind when the release 0.2 takes over its key.
    if (second := rows.get(details_id(receipt_id))) and second.run == row.run:
        with suppress(ValueError, TypeError):
            details |= json.loads(second.answer or b"")
    return Found(row, details)


def _bytes_of(answer: object) -> bytes | None:
    if isinstance(answer, str):  # mysql-connector decodes a blob that happens to be text
        return answer.encode()
    return bytes(answer) if isinstance(answer, bytes | bytearray | memoryview) else None


class Receipt:
    """One run's hold on its key in one database. The primary key lets only one run commit for it.

    `earlier` has the rows that the look-up found. If this run goes ahead, they have expired or are
    being recovered, and it may overwrite them. `details` gives what the second row is to have.
    """

    def __init__(
        self,
        receipt_id: str,
        payload: str,
        keep: float,
        earlier: Mapping[str, Row],
        details: Callable[[], Mapping[str, Any]] | None,
    ) -> None:
        self.id = receipt_id
        self._payload = payload
        self._keep = ceil(keep) + 1  # the database's clock is read in whole seconds
        self._details = details
        self._run = new_version()
        ids = [receipt_id, *[details_id(receipt_id)] * (details is not None)]
        self._replaces = {each: earlier[each].run if each in earlier else self._run for each in ids}
        self._may_exist = not earlier.keys().isdisjoint(ids)

        self.is_claimed = False  # it was committed before the handler ran
        self.is_written = False  # in a transaction, which may not have committed
        self.written_with: int | None = None  # the user's version in the last commit that had it
        self.may_be_committed = False  # a write of its run has passed its check
        self.is_refused = False

    def write(self, driver: Driver, answer: bytes | None = None) -> bool:
        """Write it in the open transaction. False if another run has the key."""
        may_exist, self._may_exist, self.is_written = self._may_exist, True, True
        rows = self._rows(answer)
        if may_exist:
            if self._update(driver, rows, self._replaces) == len(rows):
                return True
            runs = self._runs_in(driver)
            if set(runs.values()) - {self._run}:
                return False
            rows = {each: row for each, row in rows.items() if each not in runs}
        return not rows or self._insert(driver, rows)

    def update(self, driver: Driver, answer: bytes | None) -> bool:
        """Store the answer and the details, but only if this run has committed its receipt."""
        own = dict.fromkeys(self._replaces, self._run)
        return self._update(driver, self._rows(answer), own) > 0

    def is_among(self, rows: Mapping[str, Row]) -> bool:
        return self.id in rows and rows[self.id].run == self._run

    def delete(self, driver: Driver) -> None:
        marks = ", ".join("?" * len(self._replaces))
        statement = f"DELETE FROM userlock_receipts WHERE id IN ({marks}) AND run = ?"
        driver.change(statement, [*self._replaces, self._run])

    def _rows(self, answer: bytes | None) -> dict[str, bytes | None]:
        """What each row has as its `answer`."""
        rows = {self.id: answer}
        if self._details is not None:
            rows[details_id(self.id)] = json.dumps(self._details(), separators=(",", ":")).encode()
        return rows

    def _insert(self, driver: Driver, rows: Mapping[str, bytes | None]) -> bool:
        statement = (
            "INSERT INTO userlock_receipts (id, run, payload, answer, expires_at) VALUES "
            + ", ".join([f"(?, ?, ?, ?, {driver.dialect.now} + ?)"] * len(rows))
        )
        common = (self._run, self._payload)
        values = [value for each in rows for value in (each, *common, rows[each], self._keep)]
        if driver.dialect is not MYSQL:
            return driver.count(f"{statement} ON CONFLICT (id) DO NOTHING", values) == len(rows)
        try:  # INSERT IGNORE would give a warning, which a driver can be set to raise
            driver.change(statement, values)
        except Exception as error:
            if code_of(error) != _DUPLICATE_KEY:
                raise
            return False
        return True

    def _update(
        self, driver: Driver, rows: Mapping[str, bytes | None], replaces: Mapping[str, int]
    ) -> int:
        given = {each: answer for each, answer in rows.items() if answer is not None}
        # A receipt that is written again keeps its own answer. MySQL assigns from left to right.
        statement = (
            f"UPDATE userlock_receipts SET answer = CASE {'WHEN id = ? THEN ? ' * len(given)}"
            f"WHEN run = ? THEN answer END, run = ?, payload = ?, "
            f"expires_at = {driver.dialect.now} + ? "
            f"WHERE {' OR '.join(['id = ? AND run IN (?, ?)'] * len(rows))}"
        )
        values: list[object] = [value for pair in given.items() for value in pair]
        values += [self._run, self._run, self._payload, self._keep]
        values += [value for each in rows for value in (each, self._run, replaces[each])]
        return driver.count(statement, values)

    def _runs_in(self, driver: Driver) -> dict[str, int]:
        marks = ", ".join("?" * len(self._replaces))
        statement = f"SELECT id, run FROM userlock_receipts WHERE id IN ({marks})"
        statement += " FOR UPDATE" * (driver.dialect is MYSQL)  # or it would read its snapshot
        return {text_of(each): int(run) for each, run in driver.query(statement, [*self._replaces])}
