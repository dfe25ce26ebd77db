"""Follows the transactions on one connection of a DB-API driver."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from threading import RLock, get_ident
from typing import Any
from weakref import WeakSet

from userlock import LockUsageError
from userlock.adapter import BaseConnection, Transaction


class Followed(BaseConnection):
    def __init__(self, source: Hashable, raw: Any, release: Callable[[Any], object] | None) -> None:
        if (dialect := Transaction.dialect_of(raw)) is None:
            kind = type(raw)
            raise LockUsageError(
                "Database needs a connection of psycopg, psycopg2, pg8000, PyMySQL, mysqlclient, "
                f"mysql-connector or sqlite3, and got {kind.__module__}.{kind.__qualname__}"
            )
        super().__init__(source, dialect, "qmark" if dialect == "sqlite" else "format")
        self.raw, self.dialect = raw, dialect
        self._release = release
        self.is_closed = False
        self.blocks: list[ExitStack] = []  # what ends each `with` block that is open
        self.commits_on_exit = False
        self.is_pinned = False  # the driver has begun the transaction, and forbids others to end it
        self.streams: WeakSet[Any] = WeakSet()  # cursors whose rows are still on the server
        self.spare: Callable[[], AbstractContextManager[Any]] | None = None  # lends another one
        self._mutex, self._last_user = RLock(), 0

    def driver_connection(self) -> Any:
        if self.is_closed and self._release is not None:  # else the driver has an error of its own
            raise LockUsageError("this connection is closed, and has gone back to its pool")
        return self.raw

    def is_idle(self) -> bool:
        return self.is_closed

    def is_explicit(self) -> bool:
        is_autocommit = (
            getattr(self.raw, "isolation_level", "") is None and self.dialect == "sqlite"
        )
        is_autocommit |= self.commits_on_exit and getattr(self.raw, "autocommit", False) is True
        is_in_block = bool(self.blocks) and self.commits_on_exit and not is_autocommit
        return self.is_pinned or is_in_block or super().is_explicit()

    def use(self) -> None:
        with self._mutex:
            super().use()
            self._last_user = get_ident()

    @contextmanager
    def lend(self) -> Iterator[tuple[Transaction, Any]]:
        """The caller may have put it into a pool of its own, from which another thread takes it."""
        with self._mutex:
            is_taken = self._last_user != get_ident()
            with self.spare() if self.spare and is_taken else super().lend() as lent:
                yield lent

    def refresh(self) -> None:
        """sqlite3 opens no transaction for a read, so no commit has ended the earlier ones."""
        is_between = self.dialect == "sqlite" and not (self.is_closed or self.raw.in_transaction)
        if is_between and not self.is_explicit():
            self.end()

    def before_commit(self) -> None:
        try:
            super().before_commit()
        except BaseException:  # it is rolled back, and the application need not do that again
            if not self.is_pinned:
                self.roll_back()  # an interrupt may have come before the check's own rollback
                self.end()
            raise

    def may_restart(self) -> bool:
        return not (self.is_pinned or self.streams or getattr(self.raw, "unread_result", False))

    def discard(self) -> None:
        with suppress(Exception):  # it is closed already, and may say so
            self.close()

    def ending(self, send: Callable[[], Any], *, commits: bool) -> Any:
        if commits:
            self.before_commit()
        try:
            result = send()
        except Exception:  # as for a deferred constraint, which ends the transaction
            if self.dialect == "postgresql" and not self.is_pinned and not _is_open(self.raw):
                self.end()
            raise
        self.is_pinned = False
        self.end()
        return result

    def changing_autocommit(self, send: Callable[[], Any], *, is_on: bool) -> Any:
        """Turning it on commits on MySQL and SQLite. PostgreSQL's drivers refuse or roll back."""
        if is_on and self.dialect != "postgresql":
            return self.ending(send, commits=True)
        return send()

    def close(self) -> None:
        if self.is_closed:
            return
        try:
            if self._release is not None:  # or the pool's next user would commit this work
                self.roll_back()
        finally:
            if not self.is_closed:
                self.is_closed = True
                try:
                    # PyMySQL refuses to close twice, and a failed rollback has closed it already.
                    with suppress(*[] if getattr(self.raw, "open", True) else [self.raw.Error]):
                        self._release(self.raw) if self._release else self.raw.close()
                finally:
                    self.end()


def _is_open(raw: Any) -> bool:
    return bool(raw.info.transaction_status) if hasattr(raw, "info") else True
