"""Checked commits: follows one SQL transaction, and refuses its commit after a rival's."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._database import pruning, versions
from .._database.driver import DIALECTS, Driver, is_missing_table, is_snapshot_too_old
from .._database.statements import Kind, kind_of
from .._database.versions import Versions
from .._errors import LockUsageError
from .ownership import owned

_is_unchecked = ContextVar("userlock.unchecked", default=False)


@contextmanager
def unchecked() -> Iterator[None]:
    outer = _is_unchecked.set(True)
    try:
        yield
    finally:
        _is_unchecked.reset(outer)


class Transaction:
    """A SQL library's hooks make one whenever a transaction begins, inside a block or not.

    `source` names the database, as `BaseDatabase.source_of` does. `dialect` is "postgresql",
    "mysql" or "sqlite", and `paramstyle` is the driver's. Each `connection` is the driver's own,
    and so are the errors that pass through.
    """

    def __init__(self, source: Hashable, dialect: str, paramstyle: str) -> None:
        self._source = source
        self._dialect = dialect
        self._paramstyle = paramstyle
        self._start_afresh()

    @staticmethod
    def would_be_unchecked() -> bool:
        """Whether the caller is inside `unchecked()`, for a library that connects lazily."""
        return _is_unchecked.get()

    @property
    def has_only_read(self) -> bool:
        """Whether rolling it back would lose nothing."""
        return self._kinds <= {Kind.READ, Kind.BEGIN}

    def before_statement(self, connection: Any, statement: str) -> bool:
        """Returns True for a write that needs a check, and that autocommit would leave without.

        The caller must then refuse it, or run it in a transaction.
        """
        kind = kind_of(statement)
        if kind is Kind.SETTING and self._dialect == "sqlite":
            kind = self._kind_on_sqlite(connection, statement)
        is_mysql = self._dialect in ("mysql", "mariadb")
        if kind is Kind.COMMIT or (is_mysql and kind in (Kind.SCHEMA, Kind.BEGIN)):
            self.before_commit(connection)
        if kind in (Kind.COMMIT, Kind.ROLLBACK):
            # The library's own transaction may go on, and a late flush must still be checked.
            self._kinds, self._outermost_savepoint = set(), ""
            return False

        blocks = self._blocks_of_caller()
        if (blocks or kind is Kind.BEGIN) and self._is_autocommit(connection):
            self._start_afresh()  # this statement is a transaction of its own, or begins one
        if blocks and not self.is_unchecked:
            self._join(connection, blocks, kind)
        self._kinds.add(kind)
        return (
            kind is Kind.WRITE and bool(blocks and self._blocks) and self._is_autocommit(connection)
        )

    def before_commit(self, connection: Any) -> None:
        """If this raises, it has rolled the driver's connection back."""
        if Kind.WRITE not in self._kinds or self.is_unchecked:
            return
        blocks = self._blocks_of_caller()
        if not (blocks or self._blocks) or self._is_autocommit(connection):
            return
        driver = self._driver(connection)
        try:
            self._join(connection, blocks, Kind.WRITE)
            rival_of = self._check(driver)
        except BaseException:
            driver.roll_back()
            self._start_afresh()
            raise
        if rival_of:
            driver.roll_back()  # first, since listeners may be slow, or use the database
            self._start_afresh()
            for block in rival_of:
                block.refuse()
            raise rival_of[0].refusal()

    def prune(self, connection: Any, set_up: str) -> int:
        """Delete old versions and expired receipts, on an idle connection. Returns how many."""
        with _naming_missing_tables(set_up):
            return pruning.prune(self._driver(connection))

    def _check(self, driver: Driver) -> list[Versions]:
        """Change the versions, and return the blocks for which a rival had changed them."""
        blocks = [*self._blocks]
        if known := [each for each in blocks if each.is_refused or not self._blocks[each]]:
            return known
        try:
            with _naming_missing_tables(blocks[0].set_up):
                before, after = versions.write(driver, blocks)
        except Exception as error:
            if is_snapshot_too_old(error):
                return blocks
            raise
        if changed := [each for each in blocks if not each.is_unchanged(before)]:
            return changed
        for block in blocks:
            block.note_commit(before, after)
        return []

    def _join(self, connection: Any, blocks: list[Versions], kind: Kind) -> None:
        """From now on the transaction is checked for these blocks, wherever it commits."""
        if not (new := [each for each in blocks if each not in self._blocks]):
            return
        is_open = bool(self._kinds) or self._driver(connection).is_in_transaction()
        if is_open and kind not in (Kind.READ, Kind.WRITE):
            return  # a read here could spoil a SET TRANSACTION, or fail before a ROLLBACK TO
        # A transaction that is open may have a snapshot from before the block's own read.
        if unread := [each for each in new if is_open or not each.was_read]:
            with _naming_missing_tables(unread[0].set_up):
                rows = versions.read(self._driver(connection), unread, apart=not is_open)
            self._blocks |= {each: each.note_read(rows) for each in unread}
        self._blocks |= {each: True for each in new if each not in unread}

    def _kind_on_sqlite(self, connection: Any, statement: str) -> Kind:
        """There a SAVEPOINT outside a transaction begins one, and its RELEASE commits."""
        words = re.findall(r"\w+", statement.upper())
        if words[0] == "SAVEPOINT" and not connection.in_transaction:
            if self._is_autocommit(connection):
                self._start_afresh()
            self._outermost_savepoint = words[-1]
        elif words[0] == "RELEASE" and words[-1] == self._outermost_savepoint:
            return Kind.COMMIT
        return Kind.SETTING

    def _start_afresh(self) -> None:
        self._outermost_savepoint = ""
        self.is_unchecked = _is_unchecked.get()
        """Whether it began inside `unchecked()`."""
        self._kinds: set[Kind] = set()  # of the statements that it has run
        # The blocks that it is checked for, and whether its snapshot is as new as theirs.
        self._blocks: dict[Versions, bool] = {}

    def _blocks_of_caller(self) -> list[Versions]:
        every = [lease._versions for lease in owned()]
        return [*{each: None for each in every if each and each.source == self._source}]

    def _is_autocommit(self, connection: Any) -> bool:
        """A transaction that is begun by its text suspends the driver's autocommit."""
        if Kind.BEGIN in self._kinds or self._outermost_savepoint or self._dialect not in DIALECTS:
            return False
        return self._driver(connection).is_autocommit()

    def _driver(self, connection: Any) -> Driver:
        return Driver(connection, self._dialect, self._paramstyle)


@contextmanager
def _naming_missing_tables(set_up: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_missing_table(error):
            raise LockUsageError(f"userlock's tables are missing: {set_up}") from error
        raise
