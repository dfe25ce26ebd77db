"""The table `userlock_receipts`: which run has committed for a key, and what it answered."""

from math import ceil
from typing import NamedTuple

from .driver import MYSQL, Driver
from .versions import new_version


class Found(NamedTuple):
    run: int
    payload: str
    answer: bytes | None
    is_expired: bool


class Receipt:
    """One run's claim on its key. The table's primary key lets only one run commit for it."""

    def __init__(self, receipt_id: str, payload: str, keep: float) -> None:
        self.id = receipt_id
        self.payload = payload
        self._keep = ceil(keep) + 1  # the database's clock is read in whole seconds
        self._run = new_version()
        self._replaces = self._run  # the earlier run whose row this one may overwrite
        self._may_exist = False

        self.is_written = False  # in a transaction, which may not have committed
        self.written_with: int | None = None  # the user's version in the commit that last wrote it
        self.is_committed = False
        self.is_refused = False

    def look_up(self, driver: Driver, *, apart: bool) -> Found | None:
        statement = (
            f"SELECT run, payload, answer, expires_at <= {driver.dialect.now} "
            "FROM userlock_receipts WHERE id = ?"
        )
        rows = (driver.query_apart if apart else driver.query)(statement, [self.id])
        for run, payload, answer, is_expired in rows:
            # If this run goes ahead, that row has expired or is being recovered.
            self._replaces, self._may_exist = run, True
            answer = bytes(answer) if isinstance(answer, bytes | bytearray | memoryview) else None
            return Found(run, payload, answer, bool(is_expired))
        return None

    def write(self, driver: Driver, answer: bytes | None = None) -> bool:
        """Write it in the open transaction. False if another run has the key."""
        may_exist, self._may_exist, self.is_written = self._may_exist, True, True
        if may_exist and self._update(driver, answer, self._replaces):
            return True
        values = f"VALUES (?, ?, ?, ?, {driver.dialect.now} + ?)"
        into = f"INTO userlock_receipts (id, run, payload, answer, expires_at) {values}"
        statement = f"INSERT {into} ON CONFLICT (id) DO NOTHING"
        if driver.dialect is MYSQL:
            statement = f"INSERT IGNORE {into}"
        return driver.change(statement, [self.id, self._run, self.payload, answer, self._keep]) > 0

    def add_answer(self, driver: Driver, answer: bytes) -> bool:
        """Only if this run has committed its receipt."""
        return self._update(driver, answer, self._run)

    def _update(self, driver: Driver, answer: bytes | None, other_run: int) -> bool:
        statement = (
            "UPDATE userlock_receipts SET run = ?, payload = ?, answer = ?, "
            f"expires_at = {driver.dialect.now} + ? WHERE id = ? AND run IN (?, ?)"
        )
        values = [self._run, self.payload, answer, self._keep, self.id, self._run, other_run]
        return driver.change(statement, values) > 0
