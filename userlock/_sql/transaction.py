"""Checked commits: follows one SQL transaction, and refuses its commit after a rival's."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._errors import LockUsageError
from .._leases.ownership import owned
from .._mode import Mode, raise_if_enforcing
from . import pruning, versions
from .commits import check_commit
from .driver import DIALECTS, Driver, is_missing_table
from .receipts import Found, Receipt
from .statements import Kind, kind_of
from .versions import Versions

_is_unchecked = ContextVar("userlock.unchecked", default=False)


@contextmanager
def unchecked() -> Iterator[None]:
    outer = _is_unchecked.set(True)
    try:
        yield
    finally:
        _is_unchecked.reset(outer)
        # On Python 3.11, a finalizer that reads it during the reset leaves True in its cache.
        _is_unchecked.set(outer.old_value is True)


class Transaction:
    """Follows one SQL transaction, and refuses its commit if that would lose an update.

    A SQL library's hooks make one whenever a transaction begins, inside a block or not. `source`
    names the database, as `BaseDatabase.source_of` does. `dialect` is "postgresql", "mysql",
    "mariadb" or "sqlite", and `paramstyle` is the driver's.

    Each method takes the driver's own DB-API `connection`, and lets the driver's errors through. If
    userlock's tables are missing, it raises `LockUsageError`.
    """

    def __init__(self, source: Hashable, dialect: str, paramstyle: str) -> None:
        self._source = source
        self._dialect = dialect
        self._paramstyle = paramstyle
        self.is_unchecked = _is_unchecked.get()
        """Whether it began inside `UserLock.unchecked()`, and so commits without a check."""
        self._kinds: set[Kind] = set()  # of the statements that it has run
        self._expects_write = False
        self._outermost_savepoint = ""
        self._last_driver: Driver | None = None
        # The blocks that it is checked for, and whether its snapshot is as new as theirs.
        self._blocks: dict[Versions, bool] = {}
        self._receipts: dict[Receipt, Versions] = {}  # of the runs during which it has written

    @staticmethod
    def would_be_unchecked() -> bool:
        """Whether the caller is inside `unchecked()`, for a library that connects lazily."""
        return _is_unchecked.get()

    @property
    def has_only_read(self) -> bool:
        """Whether it has read, and has run nothing that a rollback would undo."""
        return self._kinds - {Kind.BEGIN} == {Kind.READ}

    @property
    def has_written(self) -> bool:
        """Whether it has written, or expects to."""
        return Kind.WRITE in self._kinds or self._expects_write

    def expect_write(self, connection: Any) -> None:
        """Note that the library has changes which it will flush later, perhaps after the block."""
        self._join(connection, self._blocks_of_caller(), Kind.WRITE)
        self._expects_write = True

    def before_statement(self, connection: Any, statement: str) -> bool:
        """Call this with the text of each statement, just before the statement is sent.

        It returns True for a write that needs a check, and that autocommit would commit without
        one. The caller must then run it in a transaction, or else call `before_autocommit`. A
        statement that commits, such as COMMIT, raises what `before_commit` does.
        """
        kind = kind_of(statement)
        if kind is Kind.SETTING and self._dialect == "sqlite":
            kind = self._kind_on_sqlite(connection, statement)
        is_mysql = self._dialect in ("mysql", "mariadb")
        if kind is Kind.COMMIT or (is_mysql and kind in (Kind.SCHEMA, Kind.BEGIN)):
            self.before_commit(connection)
        if kind in (Kind.COMMIT, Kind.ROLLBACK):
            # The library's own transaction may go on, and a late flush must still be checked.
            self._kinds.clear()
            self._outermost_savepoint = ""
            return False

        blocks = self._blocks_of_caller()
        is_autocommit = bool(blocks or kind is Kind.BEGIN) and self._is_autocommit(connection)
        if is_autocommit:
            self._start_afresh()  # this statement is a transaction of its own, or begins one
        if self.is_unchecked and Kind.WRITE not in self._kinds:
            # A mere read, such as an ORM's reload, must not exempt the writes after unchecked().
            self.is_unchecked = _is_unchecked.get()
        self._join(connection, blocks, kind)
        self._kinds.add(kind)
        return is_autocommit and kind is Kind.WRITE and not self.is_unchecked

    def before_commit(self, connection: Any) -> None:
        """Call this just before the commit, which must go ahead only if this returns.

        It raises `LockLost` if a conflicting block has committed first. Whatever it raises, it has
        rolled the driver's connection back.
        """
        if Kind.WRITE not in self._kinds or self.is_unchecked:
            return
        blocks = self._blocks_of_caller()
        if not (blocks or self._blocks) or self._is_autocommit(connection):
            return
        driver = self._driver(connection)
        try:
            self._join(connection, blocks, Kind.WRITE)
            with _NamingMissingTables(next(iter(self._blocks)).set_up):
                rival_of = check_commit(driver, self._blocks, self._receipts)
        except BaseException:
            driver.roll_back()
            self._start_afresh()
            raise
        if rival_of:
            for receipt in self._receipts:
                receipt.is_refused = True
            driver.roll_back()
            self._start_afresh()
            for block in rival_of:
                block.refuse()
            raise rival_of[0].refusal()

    def before_autocommit(self, connection: Any) -> None:
        """Call this if `before_statement` returned True, and the write can't get a transaction.

        It raises `LockUsageError` in the mode ENFORCE. In the other modes the write must work as
        it did without the lock, so its versions and receipts are committed just ahead of it.
        That raises `LockLost` if another run has committed for the request's key.
        """
        is_enforced = any(each.is_enforced for each in self._blocks)
        message = (
            "a write under AUTOCOMMIT can't be checked; use a transaction, or locks.unchecked()"
        )
        raise_if_enforcing(Mode.ENFORCE if is_enforced else Mode.OBSERVE, LockUsageError(message))
        driver = self._driver(connection)
        try:
            driver.change("BEGIN")
            self._kinds.add(Kind.BEGIN)
            self.before_commit(connection)
            driver.commit()
        except BaseException:
            driver.roll_back()
            raise
        finally:
            self._start_afresh()

    def prune(self, connection: Any, set_up: str) -> int:
        """Delete old versions and expired receipts, on an idle connection. Returns how many.

        `set_up` says how to create the tables, for the error that is raised if they are missing.
        """
        with _NamingMissingTables(set_up):
            return pruning.prune(self._driver(connection))

    def _look_up(self, connection: Any, block: Versions, receipt: Receipt) -> Found | None:
        with _NamingMissingTables(block.set_up):
            return receipt.look_up(self._driver(connection), apart=not self._is_open(connection))

    def _add_answer(
        self, connection: Any, block: Versions, receipt: Receipt, answer: bytes, if_committed: bool
    ) -> None:
        """Write it in this transaction, so that only its commit keeps it."""
        self._join(connection, [block], Kind.READ)
        self._kinds.add(Kind.SETTING)
        driver = self._driver(connection)
        if if_committed and receipt not in self._receipts:
            is_kept = receipt.is_written and receipt.add_answer(driver, answer)
        else:
            self._receipts[receipt] = block  # if another run has the key, the commit is refused
            is_kept = receipt.write(driver, answer)
        if is_kept:
            self._receipts.pop(receipt, None)

    def _commit_answer(
        self, connection: Any, block: Versions, receipt: Receipt, answer: bytes, if_committed: bool
    ) -> None:
        """Write and commit it, on a connection whose transaction has at most read."""
        if if_committed and not receipt.is_written:
            return
        driver = self._driver(connection)
        try:
            if self._is_open(connection):
                connection.commit()  # its snapshot may be too old to write from
            (receipt.add_answer if if_committed else receipt.write)(driver, answer)
            connection.commit()
        except BaseException:
            driver.roll_back()
            raise

    def _join(self, connection: Any, blocks: list[Versions], kind: Kind) -> None:
        """From now on the transaction is checked for these blocks, wherever it commits."""
        for block in blocks:
            if block not in self._blocks:  # one read serves all that are new
                self._read_versions(connection, [b for b in blocks if b not in self._blocks], kind)
            if block.receipts and kind is Kind.WRITE:
                self._receipts |= dict.fromkeys(block.receipts, block)

    def _read_versions(self, connection: Any, new: list[Versions], kind: Kind) -> None:
        is_open = self._is_open(connection)
        if is_open and kind not in (Kind.READ, Kind.WRITE):
            return  # a read must not come before SET TRANSACTION, or ROLLBACK TO after an error
        # A transaction that is open may have a snapshot from before the block's own read.
        if unread := [each for each in new if is_open or not each.was_read]:
            with _NamingMissingTables(unread[0].set_up):
                rows = versions.read(self._driver(connection), unread, apart=not is_open)
        for each in new:
            self._blocks[each] = each.note_read(rows) if each in unread else True

    def _kind_on_sqlite(self, connection: Any, statement: str) -> Kind:
        """On SQLite a SAVEPOINT outside a transaction begins one, and its RELEASE commits."""
        words = re.findall(r"\w+", statement.upper())
        if words[0] == "SAVEPOINT" and not connection.in_transaction:
            if self._is_autocommit(connection):
                self._start_afresh()
            self._outermost_savepoint = words[-1]
        elif words[0] == "RELEASE" and words[-1] == self._outermost_savepoint:
            return Kind.COMMIT
        return Kind.SETTING

    def _start_afresh(self) -> None:
        self.is_unchecked, self._outermost_savepoint = _is_unchecked.get(), ""
        self._kinds, self._blocks, self._receipts = set(), {}, {}
        self._expects_write = False

    def _blocks_of_caller(self) -> list[Versions]:
        blocks: dict[Versions, None] = {}
        for lease in owned():
            if (block := lease._versions) is not None and block.source == self._source:
                blocks[block] = None
        return [*blocks]

    def _is_open(self, connection: Any) -> bool:
        return bool(self._kinds or self._driver(connection).is_in_transaction())

    def _is_autocommit(self, connection: Any) -> bool:
        """Whether the next statement commits by itself, which it does not after a BEGIN."""
        if (
            self._dialect not in DIALECTS
            or not (driver := self._driver(connection)).is_autocommit()
        ):
            return False
        is_in_transaction = driver.is_in_transaction()
        return Kind.BEGIN not in self._kinds if is_in_transaction is None else not is_in_transaction

    def _driver(self, connection: Any) -> Driver:
        driver = self._last_driver
        if driver is None or driver.connection is not connection:
            driver = self._last_driver = Driver(connection, self._dialect, self._paramstyle)
        return driver


class _NamingMissingTables:
    """Turns the driver's error for a missing table into one that names the fix."""

    def __init__(self, set_up: str) -> None:
        self._set_up = set_up

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and is_missing_table(error):
            raise LockUsageError(f"userlock's tables are missing: {self._set_up}") from error
