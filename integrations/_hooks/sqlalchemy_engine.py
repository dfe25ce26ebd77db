"""Follows the transactions on SQLAlchemy's connections.

It listens on every engine. Which one has a user's data may be known only inside the hold, and by
then a transaction may be open. It sends nothing on a connection until a hold needs that.
"""

import sys
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import sqlalchemy

if sqlalchemy.__version__.startswith(("0.", "1.")):
    raise ImportError(f"this needs SQLAlchemy 2, and {sqlalchemy.__version__} is installed")

from sqlalchemy import Connection, Engine, NullPool, QueuePool, RootTransaction, event
from sqlalchemy.exc import DBAPIError

from userlock.adapter import BaseConnection, BaseSession

_ATTRIBUTE = "_userlock"

_connection_class: Any = Connection
_pooled_connection_of: Callable[[Connection], Any] = _connection_class.connection.fget


class Followed(BaseConnection):
    def __init__(self, connection: Connection) -> None:
        dialect = connection.dialect
        # The dialect is the source, since the copies that execution_options() makes share it.
        super().__init__(dialect, dialect.name, dialect.loaded_dbapi.paramstyle)
        self._connection: Callable[[], Any] = weakref.ref(connection)
        self.url = connection.engine.url
        self.dialect = dialect
        self.is_two_phase = False
        self.is_begun_by_listener = False  # which sends the BEGIN for each automatic transaction
        self.has_lent_driver = False  # to the application, which may have changed its settings
        self.is_begun_by_session: Callable[[], bool] | None = None
        # The executions whose rows are not all fetched yet, by the id of their cursor.
        self.unfinished: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def driver_connection(self) -> Any:
        return _pooled_connection_of(self._connection()).dbapi_connection

    def is_idle(self) -> bool:
        connection = self._connection()
        if connection is None or connection.closed or connection.get_transaction() is None:
            return True
        return bool(connection.invalidated) and not self._is_given_back()

    def is_explicit(self) -> bool:
        if self._connection()._trans_context_manager is not None:
            return True
        if super().is_explicit() and not self.is_begun_by_listener:
            return True
        return self.is_begun_by_session is not None and self.is_begun_by_session()

    def may_restart(self) -> bool:
        connection = self._connection()
        # Other pools hand one driver's connection to several users at once.
        is_own = isinstance(connection.engine.pool, QueuePool | NullPool)
        is_free = not (self.unfinished or self.is_two_phase or self._is_given_back())
        return is_own and is_free and connection.in_transaction()

    def is_streaming_from_mysql(self) -> bool:
        """MySQL's drivers drop the unread rows, or fail, if another statement comes."""
        is_mysql = self.dialect.name in ("mysql", "mariadb")
        return is_mysql and True in [each._is_server_side for each in self.unfinished.values()]

    def give_back(self) -> None:
        connection = self._connection()
        options = connection.get_execution_options()
        # An option such as an isolation level is set on the driver's connection.
        is_plain = options.keys().isdisjoint(connection.dialect.connection_characteristics)
        if is_plain and not self.has_lent_driver:
            reference, pooled = self._connection, connection._dbapi_connection

            def reconnect() -> Any:
                if (connection := reference()).closed:
                    return Connection._revalidate_connection(connection)
                connection._dbapi_connection = connection.engine.raw_connection()
                del connection._revalidate_connection
                return connection._dbapi_connection

            # SQLAlchemy calls this for a connection that it has lost, and would refuse to go on.
            connection._revalidate_connection, connection._dbapi_connection = reconnect, None
            pooled.close()

    def discard(self) -> None:
        if not (connection := self._connection()).closed:
            connection.invalidate()

    def translate(self, error: BaseException) -> BaseException:
        dialect, base = self.dialect, self.dialect.loaded_dbapi.Error
        if not isinstance(error, base):
            return error
        connection = self._connection()
        is_gone = connection.invalidated or dialect.is_disconnect(error, None, None)
        if is_gone:
            self.discard()
        return DBAPIError.instance(
            None, None, error, base, connection_invalidated=is_gone, dialect=dialect
        )

    def with_siblings(self) -> list[BaseConnection]:
        """The connections that commit together. All take them in this order, or could deadlock."""
        session = self.session()
        found = session.connections() if isinstance(session, BaseSession) else [self]
        return sorted(found, key=lambda each: str(vars(each)["url"])) if found[1:] else [self]

    def _is_given_back(self) -> bool:
        return "_revalidate_connection" in vars(self._connection())


def follow(connection: Connection) -> Followed:
    if _ATTRIBUTE not in vars(connection):
        vars(connection)[_ATTRIBUTE] = Followed(connection)
    followed: Followed = vars(connection)[_ATTRIBUTE]
    return followed


def _on_begin(connection: Connection, *transaction_id: object) -> None:
    if not connection.dialect.is_async:  # a hold never runs in an event loop
        (followed := follow(connection)).begin()
        followed.is_two_phase = bool(transaction_id)


def _on_statement(
    connection: Connection, cursor: object, statement: str, _: object, context: Any, __: object
) -> None:
    if not connection.dialect.is_async:
        (followed := follow(connection)).before_statement(statement)
        if statement[:5].upper() in ("BEGIN", "START"):
            followed.is_begun_by_listener = vars(connection).get("_Connection__in_begin", False)
        if context is not None:
            followed.unfinished[id(cursor)] = context


def _on_commit(connection: Connection) -> None:
    # A session that spans several databases is checked in all of them before any commits.
    if (followed := vars(connection).get(_ATTRIBUTE)) is not None:
        for each in followed.with_siblings():
            each.before_commit()


def _on_two_phase_commit(connection: Connection, *_: object) -> None:
    try:
        _on_commit(connection)
    except Exception as error:
        connection.invalidate(error)  # a plain rollback can't end it, so it has been closed
        raise


def _ending(real: Callable[[Any], None], *, is_commit: bool = False) -> Callable[[Any], None]:
    """SQLAlchemy has no event after a connection's commit, and does not roll back if that fails."""

    @wraps(real)
    def end(transaction: Any) -> None:
        followed = vars(transaction.connection).get(_ATTRIBUTE)
        if followed is None or transaction.connection.get_transaction() is not transaction:
            return real(transaction)
        try:
            real(transaction)
        except BaseException:
            if not transaction.is_active:
                # Its writes would go back to the pool, and be committed by the next request.
                for each in followed.with_siblings() if is_commit else [followed]:
                    each.roll_back()
                    each.end()
                if is_commit and (session := followed.session()) is not None:
                    session.end()
            raise
        followed.end()
        return None

    return end


def _pooled_connection(connection: Connection) -> Any:
    """The application takes the driver's connection this way, as for COPY or callproc."""
    pooled = _pooled_connection_of(connection)
    is_application = not sys._getframe(1).f_globals.get("__name__", "").startswith("sqlalchemy")
    if is_application and not connection.dialect.is_async:
        (followed := follow(connection)).has_lent_driver = True
        if connection.in_transaction():
            followed.note_direct_use()
    return pooled


def _closing(real: Callable[[Connection, Any], None]) -> Callable[[Connection, Any], None]:
    @wraps(real)
    def close_cursor(connection: Connection, cursor: Any) -> None:
        if (followed := vars(connection).get(_ATTRIBUTE)) is not None:
            followed.unfinished.pop(id(cursor), None)
        real(connection, cursor)

    return close_cursor


_transaction_class: Any = RootTransaction
_connection_class._safe_close_cursor = _closing(_connection_class._safe_close_cursor)
_connection_class.connection = property(_pooled_connection, doc=_pooled_connection_of.__doc__)
_transaction_class.commit = _ending(_transaction_class.commit, is_commit=True)
_transaction_class.rollback = _ending(_transaction_class.rollback)
_transaction_class.close = _ending(_transaction_class.close)
event.listen(Engine, "begin", _on_begin)
event.listen(Engine, "begin_twophase", _on_begin)
event.listen(Engine, "before_cursor_execute", _on_statement)
event.listen(Engine, "commit", _on_commit)
event.listen(Engine, "prepare_twophase", _on_two_phase_commit)
event.listen(Engine, "commit_twophase", _on_two_phase_commit)
