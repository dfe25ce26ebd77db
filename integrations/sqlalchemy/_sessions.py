"""Drops what the caller's ORM sessions have read before it got its lock."""

import threading
import weakref
from contextvars import ContextVar
from typing import NamedTuple

from sqlalchemy import Connection, event, inspect
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from userlock.adapter import Transaction

from . import _hooks

_INFO, _UNCHECKED = "userlock.use", "userlock.unchecked"

_used: ContextVar[tuple[weakref.ref[Session], ...]] = ContextVar("userlock.sessions", default=())


class _Use(NamedTuple):
    thread: int  # a context can be copied to another, which must leave the session alone
    connections: weakref.WeakSet[Connection]


def install() -> None:
    if not event.contains(Session, "after_begin", _note_use):
        event.listen(Session, "after_begin", _note_use)
        event.listen(Session, "after_transaction_create", _note_begin)


def drop_stale() -> None:
    for session in sessions_of_caller():
        if can_be_ended(session):
            session.rollback()  # which also frees its connection for the length of the wait
        for each in [*session.identity_map.values()]:
            if each not in session.deleted and (unchanged := inspect(each).unmodified):
                session.expire(each, unchanged)


def sessions_of_caller() -> list[Session]:
    alive = [session for reference in _used.get() if (session := reference()) is not None]
    me = threading.get_ident()
    return [each for each in alive if _INFO in each.info and each.info[_INFO].thread == me]


def can_be_ended(session: Session) -> bool:
    """Whether it has a transaction that nobody asked for, and whose end would lose nothing."""
    transaction = session.get_transaction()
    if transaction is None or transaction.origin is not SessionTransactionOrigin.AUTOBEGIN:
        return False
    if session.in_nested_transaction() or session.new or session.dirty or session.deleted:
        return False
    connections = [each for each in session.info[_INFO].connections if not each.closed]
    return all(_has_only_read(session, each) for each in connections)


def _has_only_read(session: Session, connection: Connection) -> bool:
    transaction = _hooks.transactions.get(connection)
    # A session that is bound to a connection may have joined somebody else's transaction.
    is_plain = session.bind is not connection and (
        connection.get_execution_options() == connection.engine.get_execution_options()
    )
    return is_plain and transaction is not None and transaction.has_only_read


def _note_begin(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        session.info[_UNCHECKED] = Transaction.would_be_unchecked()


def _note_use(session: Session, _: SessionTransaction, connection: Connection) -> None:
    # A session connects at its first statement, which may stand inside unchecked() though the
    # session's transaction began outside.
    transaction, was_unchecked = _hooks.transactions.get(connection), session.info.get(_UNCHECKED)
    if transaction and not was_unchecked:
        transaction.is_unchecked = False
    earlier = session.info.get(_INFO)
    use = _Use(threading.get_ident(), earlier.connections if earlier else weakref.WeakSet())
    use.connections.add(connection)
    session.info[_INFO] = use
    others = [each for each in _used.get() if each() not in (None, session)]
    _used.set((*others, weakref.ref(session)))
