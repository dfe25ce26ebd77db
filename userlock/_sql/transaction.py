"""Checked commits: follows a connection's transaction, and refuses its commit after a rival's."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

from .._errors import LockUsageError
from .._leases.ownership import owned
from .._mode import Mode, raise_if_enforcing
from .._runtime.clock import now
from . import pruning, tables, versions
from .commits import check_commit
from .dialects import MYSQL, POSTGRESQL, SQLITE, dialect_named, refuse_if_unknown
from .driver import Driver, dialect_of
from .receipts import Receipt
from .statements import Kind, Statement, parse
from .unchecked import is_in_unchecked, unchecked
from .versions import Versions
from .work import Work


class Transaction:
    """Follows one SQL transaction, and refuses its commit if that would lose an update.

    A `BaseConnection` has one and calls it. `source` names the database, as
    `BaseDatabase.source_of` does. `dialect` is "postgresql", "mysql", "mariadb" or "sqlite", and
    `paramstyle` is the driver's.

    Each method takes the driver's own DB-API `connection`, and lets the driver's errors through. If
    userlock's tables are missing, it raises `LockUsageError`.
    """

    def __init__(self, source: Hashable, dialect: str, paramstyle: str) -> None:
        self._source = source
        self._dialect = dialect_named(dialect)
        self._paramstyle = paramstyle
        self._last_driver: Driver | None = None
        self._was_rolled_back = False  # by userlock, since the last statement
        self._start_afresh()
        self.is_unchecked: bool = is_in_unchecked()
        """Whether it began inside `UserLock.unchecked()`, and so commits without a check."""

    def _start_afresh(self) -> None:
        """Only once the driver's transaction has ended, or its writes could commit unchecked."""
        self._work = Work()
        self.is_unchecked = True  # its first statement decides
        self._expects_write = False
        self._last = Statement(Kind.SETTING)
        self._owed_begin = ""  # a restart has ended the transaction that this statement began
        # The holds that it is checked for, and whether its snapshot is as new as theirs.
        self._holds: dict[Versions, bool] = {}
        self._receipts: dict[Receipt, Versions] = {}  # of the runs during which it has written

    @staticmethod
    def would_be_unchecked() -> bool:
        """Whether the caller is inside `unchecked()`, for a library that connects lazily."""
        return is_in_unchecked()

    @staticmethod
    def unchecked() -> AbstractContextManager[None]:
        """The same as `UserLock.unchecked`, for a library's own writes."""
        return unchecked()

    @staticmethod
    def dialect_of(connection: Any) -> str | None:
        """Return the dialect of a driver's connection, or None if that driver is not supported."""
        dialect = dialect_of(connection)
        return None if dialect is None else dialect.name

    @property
    def has_only_read(self) -> bool:
        """Whether it has read, and has run nothing that a rollback would undo."""
        return self._work.has_used_data and self._work.is_plain

    @property
    def has_written(self) -> bool:
        """Whether it has written, or expects to."""
        return (self._work.has_written and not self._work.is_alone) or self._expects_write

    def expect_write(self, connection: Any) -> None:
        """Note that the library has changes which it will flush later, perhaps after the hold."""
        self._join(connection, self._holds_of_caller(), Kind.WRITE)
        self._expects_write = True

    def before_statement(self, connection: Any, statement: str) -> bool:
        """Call this with the text of each statement, just before the statement is sent.

        It returns True for a write that needs a check, and that autocommit would commit without
        one. The caller must then run it in a transaction, or else call `before_autocommit`. A
        statement that may commit, such as COMMIT, raises what `before_commit` does.
        """
        is_autocommit = self._before(connection, parse(statement, self._dialect), statement)
        self._after_statement()
        return is_autocommit and self._needs_check()

    def before_commit(self, connection: Any) -> None:
        """Call this just before the commit, which must go ahead only if this returns.

        It raises `LockLost` if a conflicting hold has committed first. Whatever it raises, it has
        rolled the driver's connection back.
        """
        try:
            if self._needs_check() and not self._is_autocommit(connection):
                self._check(connection)
        except BaseException:
            self._roll_back(connection)
            raise

    def before_autocommit(self, connection: Any) -> None:
        """Call this if `before_statement` returned True, and the write can't get a transaction.

        A plain write raises `LockUsageError` in the mode ENFORCE. In the other modes it must work
        as it did without the lock, and a procedure may have to run this way. Their versions and
        receipts are committed just ahead of them, which raises what `before_commit` does.
        """
        if self._last.kind is Kind.READ:  # whether its functions write can't be known
            return
        if self._last.kind is Kind.WRITE:
            is_enforced = True in [each.is_enforced for each in self._holds]
            error = LockUsageError(
                "a write under AUTOCOMMIT can't be checked; use a transaction, or locks.unchecked()"
            )
            raise_if_enforcing(Mode.ENFORCE if is_enforced else Mode.OBSERVE, error)
        try:
            self._begin(connection)
            self._work.has_written = True
            self._check(connection)
            self._driver(connection).commit()
        except BaseException:
            self._roll_back(connection)
            raise
        self._work = Work()

    def create_tables(self, connection: Any) -> None:
        """Create userlock's tables on an idle connection, unless they exist."""
        refuse_if_unknown(self._dialect)
        tables.create_tables(self._driver(connection))

    def prune(self, connection: Any, set_up: str) -> int:
        """Delete old versions and expired receipts, on an idle connection. Returns how many.

        `set_up` says how to create the tables, for the error that is raised if they are missing.
        """
        with self._own_sql(set_up):
            return pruning.prune(self._driver(connection))

    def _before(self, connection: Any, statement: Statement, text: str) -> bool:
        """Returns whether the statement is a transaction of its own."""
        driver, kind = self._driver(connection), statement.kind
        if self._work.is_alone and not self._work.began_with:
            self._start_afresh()  # autocommit may have been turned off since
        # SQLite refuses the application's own ROLLBACK, if ours has left it nothing to end.
        if self._was_rolled_back and kind is Kind.ROLLBACK and self._dialect is SQLITE:
            driver.begin()
        self._was_rolled_back = False
        if self._dialect is SQLITE and kind is Kind.SETTING:
            kind = self._kind_on_sqlite(connection, statement)
        commits_first = self._dialect is MYSQL and kind in (Kind.SCHEMA, Kind.BEGIN)
        # PostgreSQL lets a transaction turn read-only after its writes, too late for a check.
        if kind is Kind.COMMIT or commits_first or (statement.words and statement.makes_read_only):
            self.before_commit(connection)
        driver.has_set_autocommit |= "AUTOCOMMIT" in statement.words
        if kind in (Kind.COMMIT, Kind.ROLLBACK):
            self._send_owed_begin(connection)
            self._last = statement._replace(kind=kind)
            return False

        is_autocommit = kind is not Kind.SETTING and self._is_autocommit(connection)
        if is_autocommit:
            self._start_afresh()
        if self.is_unchecked and not self._work.has_written:
            # A mere read, such as an ORM's reload, must not exempt the writes after unchecked().
            self.is_unchecked = is_in_unchecked()
        self._join(connection, self._holds_of_caller(), Kind.WRITE if statement.may_write else kind)
        self._send_owed_begin(connection)
        self._work.note(statement, driver)
        self._last = statement
        if kind is Kind.BEGIN:
            self._work.began_with = text
        if kind >= Kind.WRITE and not is_autocommit and self._needs_check():
            self._before_write(connection, kind, text)
        self._work.is_alone = is_autocommit and kind is not Kind.BEGIN
        self._work.may_have_ended = kind in (Kind.SCHEMA, Kind.PROCEDURE, Kind.SCRIPT)
        return self._work.is_alone

    def _after_statement(self) -> bool:
        """Returns whether the statement has ended the driver's transaction."""
        if has_ended := self._last.kind in (Kind.COMMIT, Kind.ROLLBACK):
            # The library's own transaction may go on, and a late flush must still be checked.
            self._work, self._last = Work(), Statement(Kind.SETTING)
        return has_ended

    def _before_write(self, connection: Any, kind: Kind, text: str) -> None:
        if self._dialect is SQLITE and text[:6].upper() not in ("INSERT", "UPDATE", "DELETE"):
            self._driver(connection).begin()  # sqlite3 would not, and WITH … UPDATE would commit
        if kind is Kind.SCRIPT or (kind is Kind.PROCEDURE and self._dialect is MYSQL):
            self.before_commit(connection)  # so that its own COMMIT carries version and receipt
            self._work.is_checked, self._work.is_checked_ahead = False, True

    def _needs_check(self) -> bool:
        if not self._work.may_have_written or self.is_unchecked or self._work.is_checked:
            return False
        return bool(self._holds or self._holds_of_caller())

    def _check(self, connection: Any) -> None:
        driver = self._driver(connection)
        if self._work.is_checked_ahead and driver.is_in_transaction() is False:
            return  # the statement has committed all its work, after its own check
        if not self._work.settle(driver):
            return
        self._join(connection, self._holds_of_caller(), Kind.WRITE)
        with self._own_sql(next(iter(self._holds)).set_up):
            refused = check_commit(driver, self._holds, self._receipts)
        if refused:
            for receipt in self._receipts:
                receipt.is_refused = True
            for hold in refused:
                hold.refuse()
            raise refused[0].refusal()
        self._work.is_checked = True

    def _begin(self, connection: Any) -> None:
        """Under autocommit, open a transaction for the statement that `_before` was told of."""
        self._work.began_with = "BEGIN"
        self._driver(connection).change("BEGIN")

    def _send_owed_begin(self, connection: Any) -> None:
        if self._owed_begin:
            self._work.open(driver := self._driver(connection))
            driver.change(self._owed_begin)
            self._work.began_with, self._owed_begin = self._owed_begin, ""

    def _roll_back(self, connection: Any) -> None:
        self._driver(connection).roll_back()
        self._start_afresh()
        self._was_rolled_back = True

    def _join(self, connection: Any, holds: list[Versions], kind: Kind) -> None:
        """From now on the transaction is checked for these holds, wherever it commits."""
        if new := [each for each in holds if each not in self._holds]:
            self._read_versions(connection, new, kind)
        if kind is Kind.WRITE:
            for hold in holds:
                self._receipts |= dict.fromkeys(hold.receipts, hold)

    def _read_versions(self, connection: Any, new: list[Versions], kind: Kind) -> None:
        is_open = self._is_open(connection)
        if is_open and kind not in (Kind.READ, Kind.WRITE):
            return  # a read must not come before SET TRANSACTION, or ROLLBACK TO after an error
        # A transaction that is open may have a snapshot from before the hold's own read.
        if unread := [each for each in new if is_open or not each.was_read]:
            asked_at = now()
            with self._own_sql(unread[0].set_up):
                rows = versions.read(self._driver(connection), unread, apart=not is_open)
        for each in new:
            self._holds[each] = each.note_read(rows, asked_at) if each in unread else True

    def _kind_on_sqlite(self, connection: Any, statement: Statement) -> Kind:
        """On SQLite a SAVEPOINT outside a transaction begins one, and its RELEASE commits."""
        first, outermost = statement.words[:1], self._work.outermost_savepoint
        if first == ("SAVEPOINT",) and not connection.in_transaction and not self._owed_begin:
            if self._is_autocommit(connection):
                self._start_afresh()
            self._work.outermost_savepoint = statement.savepoint
        elif first == ("RELEASE",) and outermost is not None:
            is_same = statement.savepoint == outermost or "" in (statement.savepoint, outermost)
            return Kind.COMMIT if is_same else Kind.SETTING
        return Kind.SETTING

    def _holds_of_caller(self) -> list[Versions]:
        found = [lease._versions for lease in owned()]
        return [*{each: None for each in found if each and each.source == self._source}]

    def _is_open(self, connection: Any) -> bool:
        if self._is_autocommit(connection):
            return False
        is_in_transaction = self._driver(connection).is_in_transaction()
        if self._dialect is POSTGRESQL and is_in_transaction is not None:
            return is_in_transaction
        return bool(self._work.is_open or is_in_transaction)

    def _is_autocommit(self, connection: Any) -> bool:
        """Whether the next statement commits by itself, which it does not after a BEGIN."""
        driver = self._driver(connection)
        return not self._owed_begin and driver.is_autocommit() and not self._work.has_begun(driver)

    def _driver(self, connection: Any) -> Driver:
        driver = self._last_driver
        if driver is None or driver.connection is not connection:
            driver = self._last_driver = Driver(connection, self._dialect, self._paramstyle)
        return driver

    def _own_sql(self, set_up: str) -> tables.NamingMissingTables:
        refuse_if_unknown(self._dialect)
        return tables.NamingMissingTables(set_up)
