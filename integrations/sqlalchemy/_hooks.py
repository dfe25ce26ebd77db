"""Has userlock follow the transactions on SQLAlchemy's connections, for checked commits.

It listens on every engine. Which one has a user's data may be known only inside the block, and by
then a transaction may be open.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import URL, Connection, Dialect, Engine, event
from sqlalchemy.exc import DBAPIError

from userlock.adapter import Transaction

from ._used import UsedByCaller

transactions: WeakKeyDictionary[Connection, Transaction] = WeakKeyDictionary()
streaming: WeakSet[Connection] = WeakSet()  # those whose cursors may still be read
_connections: UsedByCaller[Connection] = UsedByCaller("userlock.connections")
_given_urls: set[URL] = set()
_seen: WeakSet[Dialect] = WeakSet()  # the engines that were given to a Database, or have committed


def note_given(engine: Engine) -> None:
    _seen.add(engine.dialect)
    _given_urls.add(engine.url)


def _warn_of_second_engine(engine: Engine) -> None:
    """All seems to work if `Database` has one engine and the handlers use another."""
    _seen.add(engine.dialect)
    if engine.url.database not in (None, "", ":memory:") and engine.url in _given_urls:
        logging.getLogger("userlock").warning(
            "a second engine commits to %s, and its commits are not checked; "
            "give Database the engine that your handlers use",
            engine.url.database,
        )


def install() -> None:
    if not event.contains(Engine, "commit", _before_commit):
        event.listen(Engine, "begin", _begin)
        event.listen(Engine, "begin_twophase", _begin)
        event.listen(Engine, "prepare_twophase", _before_two_phase_commit)
        event.listen(Engine, "commit_twophase", _before_two_phase_commit)
        event.listen(Engine, "before_cursor_execute", _before_statement)
        event.listen(Engine, "commit", _before_commit)


def new_transaction(connection: Connection) -> Transaction:
    dialect = connection.dialect
    return Transaction(dialect, dialect.name, dialect.loaded_dbapi.paramstyle)


@contextmanager
def driver_of(connection: Connection) -> Iterator[Any]:
    """The driver's connection. Its errors are treated as those of SQLAlchemy's own statements."""
    raw = connection.connection.dbapi_connection
    try:
        yield raw
    except BaseException as error:
        _handle_error(connection, raw, error)
        raise


def _handle_error(connection: Connection, raw: Any, error: BaseException) -> None:
    dialect = connection.dialect
    base = dialect.loaded_dbapi.Error
    if isinstance(error, base):
        if is_gone := dialect.is_disconnect(error, raw, None):
            connection.invalidate(error)
        raise DBAPIError.instance(
            None, None, error, base, connection_invalidated=is_gone, dialect=dialect
        ) from error
    if not isinstance(error, Exception):  # an interruption may have left a reply unread
        connection.invalidate(error)


def connections_of_caller() -> list[Connection]:
    """The caller's connections that have an open transaction, oldest first."""
    alive = _connections.alive()
    return [c for c in alive if c in transactions and c.in_transaction() and not c.invalidated]


def _begin(connection: Connection, *_: object) -> None:
    transactions[connection] = new_transaction(connection)
    _connections.add(connection)


def _before_statement(
    connection: Connection,
    cursor: object,
    statement: str,
    parameters: object,
    context: Any,
    *_: object,
) -> None:
    if context is not None and context.execution_options.get("stream_results"):
        streaming.add(connection)
    if (transaction := transactions.get(connection)) is None:
        transaction = transactions[connection] = new_transaction(connection)
    raw = connection.connection.dbapi_connection
    try:  # as driver_of() does, without its cost for each statement
        if transaction.before_statement(raw, statement):
            transaction.before_autocommit(raw)
    except BaseException as error:
        _handle_error(connection, raw, error)
        raise


def _before_commit(connection: Connection) -> None:
    if connection.dialect not in _seen:
        _warn_of_second_engine(connection.engine)
    transaction = transactions.pop(connection, None)
    if transaction is not None and not connection.invalidated:
        raw = connection.connection.dbapi_connection
        try:
            transaction.before_commit(raw)
        except BaseException as error:
            _handle_error(connection, raw, error)
            raise


def _before_two_phase_commit(connection: Connection, *_: object) -> None:
    try:
        _before_commit(connection)
    except Exception as error:
        connection.invalidate(error)  # a plain rollback can't end it, so it has been closed
        raise
