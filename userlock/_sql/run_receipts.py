"""The receipts of one run: on which connection, and in which transaction, each is written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from .._errors import LockUsageError, UserLockError
from .._leases.lease import Lease
from .._leases.units import units_of_caller
from .._log import log
from . import receipts
from .connection import BaseConnection, connections_of_caller
from .database import BaseDatabase
from .dialects import SQLITE
from .driver import Driver
from .receipts import Receipt, Row
from .snapshots import restart
from .statements import Kind
from .transaction import Transaction
from .versions import Versions

_Lending = AbstractContextManager[tuple[Transaction, Any]]


class RunReceipts:
    """A run has a receipt for each database of its users, and writes those that it commits to."""

    def __init__(self, database: BaseDatabase, leases: Sequence[Lease]) -> None:
        self._database = database
        self._leases = [*leases]
        checked = [each._versions for each in leases if each._versions is not None]
        by_source: dict[object, Versions] = {}
        for each in checked:
            by_source.setdefault(each.source, each)
        self.holds = [*by_source.values()]  # that of the user whose key it is comes first
        self._receipts: dict[Versions, Receipt] = {}

    @property
    def is_refused(self) -> bool:
        refused = [each._versions.is_refused for each in self._leases if each._versions]
        return True in refused + [each.is_refused for each in self._receipts.values()]

    @property
    def may_be_committed(self) -> bool:
        return True in [each.may_be_committed for each in self._receipts.values()]

    def look_up(self, ids: Sequence[str]) -> list[dict[str, Row]]:
        """The rows of these receipts, in each database."""
        return [look_up(self._database, each.location, ids) for each in self.holds]

    def prepare(self, new: Sequence[Receipt]) -> None:
        self._receipts = dict(zip(self.holds, new, strict=True))

    def attach(self, run: object) -> None:
        """From now on, each write of the run's holds carries the receipt."""
        for hold, receipt in self._receipts.items():
            hold.receipts[receipt] = run

    def detach(self) -> None:
        for hold, receipt in self._receipts.items():
            hold.receipts.pop(receipt, None)

    def expect_flushes(self) -> None:
        """Give the receipts to the changes that are not flushed yet."""
        if True in [receipt in hold.receipts for hold, receipt in self._receipts.items()]:
            for unit in units_of_caller():
                if unit.has_changes():
                    unit._expect_flush(self._leases)

    def claim(self) -> bool:
        """Commit the receipt before the handler runs. False if another run has the key."""
        hold = self.holds[0]
        for connection in connections_of_caller(hold.source):
            if connection.transaction._dialect is not SQLITE or connection.is_under_test():
                continue
            if not connection._restart() and connection.driver_connection().in_transaction:
                raise LockUsageError(
                    "claim_first needs a commit of its own, and on SQLite the caller's open "
                    "transaction would block that; take the lock before the transaction begins"
                )
        receipt = self._receipts[hold]
        receipt.is_claimed = self._commit(hold, receipt.write)
        return receipt.is_claimed

    def store(self, answer: bytes | None, *, is_failure: bool) -> None:
        """Store the answer, or None for a receipt alone. A failure counts only beside a commit."""
        writers = [
            (h, c) for h in self.holds for c in connections_of_caller(h.source) if _writes(c)
        ]
        if is_failure or self.may_be_committed:  # then other work's transactions decide nothing
            writers = [(h, c) for h, c in writers if self._receipts[h] in c.transaction._receipts]
        if is_failure:
            self._withdraw_claim([connection for _, connection in writers])
        if self.is_refused:
            return
        if len(writers) > 1:
            for hold, connection in writers:
                connection.transaction._receipts[self._receipts[hold]] = hold
            raise LockUsageError("several transactions that have written are still open")
        if not writers and not is_failure and not self.may_be_committed:
            own = connections_of_caller(self.holds[0].source)
            writers = [(self.holds[0], each) for each in own if _can_take_answer(each)][-1:]
        for hold, connection in writers:
            _add_answer(connection, hold, self._receipts[hold], answer)
            if hold is not self.holds[0]:
                connection._after_end.append(
                    partial(self._or_log, self._copy_to_own_database, hold, answer)
                )
        if not writers and not is_failure:
            hold = next((h for h, r in self._receipts.items() if r.is_written), self.holds[0])
            self._commit(hold, partial(self._receipts[hold].write, answer=answer))
            if hold is not self.holds[0]:
                self._copy_to_own_database(hold, answer)
        elif not writers:
            self.update(answer)

    def update(self, answer: bytes | None = None) -> None:
        """Store the answer and the present details, in the receipts that were committed."""
        for hold, receipt in self._receipts.items():
            if receipt.may_be_committed or (receipt.is_claimed and self.may_be_committed):
                self._commit(hold, partial(receipt.update, answer=answer))

    def _withdraw_claim(self, open_writers: list[BaseConnection]) -> None:
        """Delete the claim, once it is certain that the run commits nothing."""
        hold = self.holds[0]
        if not self._receipts[hold].is_claimed or self.may_be_committed:
            return
        if open_writers:
            rest = partial(self._or_log, self._withdraw_after_end, open_writers[1:])
            open_writers[0]._after_end.append(rest)
        else:
            self._commit(hold, self._receipts[hold].delete)

    def _withdraw_after_end(self, others: list[BaseConnection]) -> None:
        self._withdraw_claim([each for each in others if each.transaction.has_written])

    def _copy_to_own_database(self, hold: Versions, answer: bytes | None) -> None:
        """`UserLock.receipt` and the release 0.2 look only in the database of the key's user."""
        receipt, own = self._receipts[hold], self.holds[0]
        if receipt.is_among(look_up(self._database, hold.location, [receipt.id])):
            self._commit(own, partial(self._receipts[own].write, answer=answer))

    def _or_log(self, change: Callable[..., None], *arguments: object) -> None:
        """For after the caller's transaction, whose end must not seem to have failed."""
        try:
            change(*arguments)
        except Exception as error:
            if not self._database._is_own_error(error):
                raise
            log.warning("a key's receipt could not be brought up to date: %r", error)

    def _commit(self, hold: Versions, change: Callable[[Driver], bool | None]) -> bool:
        """Commit a change apart from the caller's work. False if the change returns that."""
        try:
            return self._commit_on(self._database._lend_idle(hold.location), change)
        except Exception as error:
            if isinstance(error, UserLockError) or not self._database._is_own_error(error):
                raise
        # The connection may have died while the handler ran. Each change is safe to repeat.
        return self._commit_on(self._database.borrow_spare(hold.location), change)

    def _commit_on(self, lending: _Lending, change: Callable[[Driver], bool | None]) -> bool:
        with _own_sql(self._database, lending) as (transaction, raw):
            driver = transaction._driver(raw)
            if not restart(transaction, raw):  # it is a test's, which must not be committed
                return change(driver) is not False
            return driver.apart(partial(change, driver)) is not False


def look_up(database: BaseDatabase, location: Any, ids: Sequence[str]) -> dict[str, Row]:
    with _own_sql(database, database._lend_any(location)) as (transaction, raw):
        apart = not transaction._is_open(raw)
        return receipts.read(transaction._driver(raw), ids, apart=apart)


@contextmanager
def _own_sql(database: BaseDatabase, lending: _Lending) -> Iterator[tuple[Transaction, Any]]:
    with lending as lent, lent[0]._own_sql(database.set_up):
        yield lent


def _writes(connection: BaseConnection) -> bool:
    """Whether its open transaction has written, or will when its session flushes."""
    transaction = connection.transaction
    if transaction._expects_write or not transaction._work.may_have_written:
        return transaction._expects_write
    if transaction._work.is_read_only:
        return False
    with connection.lend() as (_, raw):
        return transaction._is_open(raw) and transaction._work.settle(transaction._driver(raw))


def _can_take_answer(connection: BaseConnection) -> bool:
    """Whether the handler runs inside a transaction of its caller's, whose end decides."""
    is_read_only = connection.transaction._work.is_read_only
    return connection.is_explicit() and not is_read_only


def _add_answer(
    connection: BaseConnection, hold: Versions, receipt: Receipt, answer: bytes | None
) -> None:
    """Write it in the open transaction, so that only the commit of that transaction keeps it."""
    with connection.lend() as (transaction, raw), transaction._own_sql(hold.set_up):
        driver, work = transaction._driver(raw), transaction._work
        transaction._join(raw, [hold], Kind.READ)
        transaction._send_owed_begin(raw)
        work.open(driver)
        work.is_plain = False
        connection._note_write_here()
        if receipt.is_claimed:  # an insert could fail the handler's transaction, for its snapshot
            receipt.update(driver, answer)
            return
        transaction._receipts[receipt] = hold  # if another run has the key, the commit is refused
        if receipt.write(driver, answer):
            del transaction._receipts[receipt]
