"""One connection of a SQL library: all that the library's hooks have to call."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from .._leases.ownership import owned, requests_of_caller
from .._leases.requests import Request
from .._leases.units import UnitOfWork, units_of_caller
from .._log import log_sparingly
from .._user import Guest
from .autocommit import begin_alone, commit_alone, send_alone
from .dialects import MYSQL, is_database_error
from .questions import ANY_FUNCTION
from .snapshots import has_old_snapshot, restart
from .statements import Kind, Lifetime, Statement, parse
from .transaction import Transaction

T = TypeVar("T")

_EXEMPT = Statement(Kind.SETTING, Lifetime.TRANSACTION)
_DIRECT_USE = Statement(Kind.READ, Lifetime.CONNECTION, frozenset([ANY_FUNCTION]))


class BaseConnection(UnitOfWork, ABC):
    """Follows one connection of a SQL library, with the lock alone and for checked commits.

    Subclass it, and have the library send its statements through `execute`. Call `before_commit`
    before each commit, and `end` after each transaction, however that has ended. The arguments are
    those of `Transaction`.
    """

    def __init__(self, source: Hashable, dialect: str, paramstyle: str) -> None:
        super().__init__()
        self.transaction = Transaction(source, dialect, paramstyle)
        """The `Transaction` that checks its commits."""
        self.transaction._start_afresh()
        self.source = source
        """Its database, as `BaseDatabase.source_of` names that."""
        self.session: Callable[[], UnitOfWork | None] = lambda: None
        """Gives the session that it serves, if any. Users are then kept until that one ends."""
        self._has_own_state = False  # which another connection would lack
        self._is_used_directly = False
        self._unlocked: weakref.ref[Request] | None = None  # has written in it without a lock
        self._after_end: list[Callable[[], None]] = []

    @abstractmethod
    def driver_connection(self) -> Any:
        """Return the driver's own DB-API connection."""

    def is_explicit(self) -> bool:
        """Whether the application has begun the open transaction, and so is sure to end it."""
        return bool(self.transaction._work.began_with or self.transaction._owed_begin)

    def is_under_test(self) -> bool:
        """Whether a test's transaction surrounds everything, so that nothing is ever committed."""
        return False

    def may_restart(self) -> bool:
        """False if ending a transaction that has only read would do harm, as to an open cursor."""
        return True

    def give_back(self) -> None:
        """Close the idle connection or return it to its pool, and open another on its next use."""

    def discard(self) -> None:
        """Forget the driver's connection, which userlock has had to close."""

    def translate(self, error: BaseException) -> BaseException:
        """Return the library's own error for one that the driver gave userlock."""
        return error

    def begin(self) -> None:
        """Note that a transaction begins, if the library knows that before its first statement."""
        self.end()
        self.use()
        self.transaction.is_unchecked = Transaction.would_be_unchecked()

    def note_connected(self) -> None:
        """Note that the library has opened a new connection."""
        self._has_own_state = self._is_used_directly = False
        self.end()

    def note_direct_use(self) -> None:
        """Note that the application has taken the driver's connection, and may write unseen."""
        self._is_used_directly = True
        self._before(_DIRECT_USE, "")

    def before_statement(self, text: str) -> None:
        """In place of `execute`, for a library whose statements can't be put in a transaction."""
        if self._before(parse(text, self.transaction._dialect), text):
            self._call(self.transaction.before_autocommit)
        self.transaction._after_statement()

    def execute(
        self,
        text: str,
        send: Callable[[], T],
        fetch: Callable[[], object] = tuple,
        *,
        is_script: bool = False,
        is_exempt: bool = False,
    ) -> T:
        """Return `send()`, which sends the statement `text`.

        Under autocommit, a write is checked in a transaction of its own. `fetch()` must then read
        the statement's rows into memory. A script commits by itself, as `executescript` does. An
        exempt write is neither checked nor reported.
        """
        statement = _EXEMPT if is_exempt else parse(text, self.transaction._dialect)
        if is_script:
            statement = statement._replace(kind=Kind.SCRIPT if statement.may_write else Kind.COMMIT)
        is_alone = self._before(statement, text)
        try:
            result = send_alone(self, statement, send, fetch) if is_alone else send()
        except BaseException:
            self.transaction._work.may_have_ended = True  # as after a deadlock on MySQL
            raise
        if self.transaction._after_statement():
            (self._finish if self.transaction._expects_write else self.end)()
        return result

    @contextmanager
    def executing(self, text: str) -> Iterator[None]:
        """As `execute`, for a statement that lasts as long as a `with` block, such as COPY."""
        if not self._before(parse(text, self.transaction._dialect), text):
            yield
            return
        try:
            begin_alone(self)
            yield
            commit_alone(self)
        except BaseException:
            self.roll_back()
            raise

    def before_commit(self) -> None:
        """Check the open transaction. Whatever this raises, the transaction is rolled back."""
        try:
            if self._unlocked and (request := self._unlocked()):
                self._judge(request)
            if self._is_used_directly and not self.is_idle():
                self._before(_DIRECT_USE, "")
            if not self.is_idle() and self.transaction._needs_check():
                self._call(self.transaction.before_commit)
        except BaseException:
            self.roll_back()
            raise

    def roll_back(self) -> None:
        """Roll the driver's connection back, for a failure that the library does not expect."""
        if self.transaction._work.is_open and not self.is_idle():
            self._call(self.transaction._roll_back)

    def end(self, *, is_connected: bool = True) -> None:
        """Note that the driver's transaction has ended, or its connection. It is safe to repeat."""
        self.transaction._start_afresh()
        if not is_connected:
            self._after_end.clear()
        self._finish()

    @contextmanager
    def lend(self) -> Iterator[tuple[Transaction, Any]]:
        """Lend what `BaseDatabase.borrow` does, with errors as the library would raise them."""
        connection = self.driver_connection()
        try:
            yield self.transaction, connection
        except BaseException as error:
            self._raise_as_library(error)
            raise

    def before_wait(self) -> None:
        """End a transaction that has only read, and give the connection back."""
        with _unless_it_fails():
            if self._restart() and not self._has_own_state:
                self.give_back()

    def _drop_snapshot(self) -> None:
        work = self.transaction._work
        if not work.has_used_data or work.is_alone or self.is_idle() or self.is_under_test():
            return
        if self._is_used_directly:  # the hold may write through a cursor that it has already
            self._note_write_here()
        # MySQL takes no question while rows are unread, and its default keeps a snapshot. Another
        # thread's connection may be in the middle of a statement.
        may_be_busy = self.transaction._dialect is MYSQL or self._is_borrowed()
        may_ask = not may_be_busy or self.may_restart()
        with _unless_it_fails():
            is_old = not may_ask or self._call(partial(has_old_snapshot, self.transaction))
            if is_old and not self._restart():
                log_sparingly(
                    "a transaction has a snapshot from before the lock, and can't be restarted, as "
                    "it has done more than read; take the lock before the transaction begins",
                    level=logging.WARNING,
                )

    def _restart(self) -> bool:
        """Whether the connection has no transaction now."""
        if self.is_idle() or self.is_under_test() or not self.may_restart():
            return False
        return self._call(partial(restart, self.transaction))

    def _before(self, statement: Statement, text: str) -> bool:
        """Returns whether the statement needs a transaction of its own, for its check."""
        self.use()
        if (session := self.session()) is not None:
            session.use()
        requests = requests_of_caller() if statement.may_write else []
        for request in requests:
            request.before_write()
        if statement.kind is Kind.COMMIT:
            self.before_commit()
        try:
            is_alone = self.transaction._before(self.driver_connection(), statement, text)
        except BaseException as error:
            self._raise_as_library(error)
            raise
        self._has_own_state |= statement.state is Lifetime.CONNECTION
        if self._is_used_directly:
            self.transaction._work.functions.add(ANY_FUNCTION)
            self.transaction._work.is_plain = False
        if statement.kind >= Kind.WRITE and not self.transaction.is_unchecked:
            self._watch(requests, is_alone or statement.kind is Kind.SCRIPT)
        if statement is _EXEMPT:
            is_alone = self.transaction._is_autocommit(self.driver_connection())
        if (statement.may_write or statement is _EXEMPT) and not is_alone:
            self._note_write_here()
        return is_alone and statement is not _EXEMPT and self.transaction._needs_check()

    def _is_usable(self) -> bool:
        driver = self.transaction._last_driver
        return driver is None or not self.transaction._work.is_open or driver.is_usable()

    def _note_write_here(self) -> None:
        if not self.is_under_test():
            (self.session() or self)._note_write()

    def _watch(self, requests: list[Request], commits_now: bool) -> None:
        for request in [each for each in requests if each.watch is not None][:1]:
            self._unlocked = None if commits_now else weakref.ref(request)
            if commits_now:
                self._judge(request)

    def _judge(self, request: Request) -> None:
        users = [each for each in owned() if each._user and not isinstance(each._user, Guest)]
        is_locked = request.has_hold or bool(users)
        if request.watch is not None and not is_locked:
            request.watch.before_commit(self.source)

    def _finish(self) -> None:
        self._unlocked = None
        try:
            for callback in self._after_end.copy():
                self._after_end.remove(callback)
                callback()
        finally:
            UnitOfWork.end(self)

    def _call(self, function: Callable[[Any], T]) -> T:
        connection = self.driver_connection()
        try:
            return function(connection)
        except BaseException as error:
            self._raise_as_library(error)
            raise

    def _raise_as_library(self, error: BaseException) -> None:
        if (driver := self.transaction._last_driver) is not None and driver.was_closed:
            self.discard()
            self.transaction._last_driver = None
            self.transaction._start_afresh()
        if (translated := self.translate(error)) is not error:
            raise translated from error


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    """The hold may never use a connection that has died. If it does, it gets an error then."""
    try:
        yield
    except Exception as error:
        if not is_database_error(error.__cause__ or error) and not is_database_error(error):
            raise


def connections_of_caller(source: Hashable) -> list[BaseConnection]:
    """Those to one database that are in use. Oldest first."""
    found = [each for each in units_of_caller() if isinstance(each, BaseConnection)]
    return [each for each in found if each.source == source and not each.is_idle()]
