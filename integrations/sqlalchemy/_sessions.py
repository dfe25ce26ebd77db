"""Follows the caller's ORM sessions, to drop what they have read before it got its lock."""

from collections.abc import Hashable

from sqlalchemy import Connection, event, inspect
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from userlock.adapter import Transaction

from . import _hooks
from ._used import UsedByCaller

_INFO = "userlock"

_sessions: UsedByCaller[Session] = UsedByCaller("userlock.sessions")
sessions_of_caller = _sessions.alive


class _Use:
    """What is known of one session. All but `sources` is about its latest transaction."""

    def __init__(self) -> None:
        self.sources: set[Hashable] = set()
        self.connections: list[Connection] = []
        self.others: list[
            Connection
        ] = []  # already in a transaction when the session began its own
        self.began_unchecked = False


def install() -> None:
    if not event.contains(Session, "after_begin", _note_connection):
        event.listen(Session, "after_transaction_create", _note_begin)
        event.listen(Session, "after_begin", _note_connection)


def drop_stale(sources: set[Hashable]) -> None:
    for session in sessions_of_caller():
        used = _use_of(session).sources
        if sources.isdisjoint(used):
            continue
        if used <= sources and can_be_ended(session):
            session.rollback()  # which also frees its connection for the length of the wait
        for each in [*session.identity_map.values()]:
            if each not in session.deleted and (unchanged := inspect(each).unmodified):
                session.expire(each, unchanged)


def can_be_ended(session: Session) -> bool:
    """Whether it has a transaction that nobody asked for, and whose end would lose nothing."""
    transaction = session.get_transaction()
    if transaction is None or transaction.origin is not SessionTransactionOrigin.AUTOBEGIN:
        return False
    if session.in_nested_transaction() or has_changes(session):
        return False
    return all(_has_only_read(session, each) for each in connections_of(session))


def has_changes(session: Session) -> bool:
    return bool(session.new or session.dirty or session.deleted)


def connections_of(session: Session) -> list[Connection]:
    return [each for each in _use_of(session).connections if not each.closed]


def _has_only_read(session: Session, connection: Connection) -> bool:
    if connection in _use_of(session).others or connection in _hooks.streaming:
        return False
    # Options such as an isolation level would end with the transaction.
    if connection.get_execution_options() != connection.engine.get_execution_options():
        return False
    transaction = _hooks.transactions.get(connection)
    return transaction is not None and transaction.has_only_read


def _use_of(session: Session) -> _Use:
    use: _Use = session.info.get(_INFO) or session.info.setdefault(_INFO, _Use())
    return use


def _note_begin(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        _sessions.add(session)
        use = _use_of(session)
        use.began_unchecked = Transaction.would_be_unchecked()
        use.connections, use.others = [], _hooks.connections_of_caller()


def _note_connection(session: Session, _: SessionTransaction, connection: Connection) -> None:
    use = _use_of(session)
    use.connections += [connection] * (connection not in use.connections)
    use.sources.add(connection.dialect)
    # A session connects at its first statement, which may stand inside unchecked() though the
    # session's transaction began outside.
    if (transaction := _hooks.transactions.get(connection)) and not use.began_unchecked:
        transaction.is_unchecked = False
