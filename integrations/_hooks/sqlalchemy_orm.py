"""Follows SQLAlchemy's sessions: what each has loaded, and what it has yet to flush."""

import weakref
from collections.abc import Sequence
from typing import Any

from . import sqlalchemy_engine  # first, as it refuses a version that is too old

# isort: split
from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import (
    InstanceState,
    Mapper,
    Session,
    SessionTransaction,
    SessionTransactionOrigin,
)

from userlock.adapter import BaseConnection, BaseSession, Transaction, on_arguments

from . import sqlalchemy_expiry as expiry

_ATTRIBUTE = "_userlock"


class _Session(BaseSession):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session: Any = weakref.ref(session)
        self.followed: list[Any] = []  # the connections of its transaction
        self.began_unchecked = self.is_async = False
        # Only these need expiring, so that a hold's cost does not grow with the session.
        self.loaded: weakref.WeakSet[InstanceState[Any]] = weakref.WeakSet()

    def connections(self) -> list[BaseConnection]:
        return [each for each in self.followed if not each.is_idle()]

    def connection_for_changes(self, location: Any) -> BaseConnection | None:
        if not isinstance(location, Engine):
            return None
        for each in self.followed:
            if each.dialect is location.dialect and not each.is_idle():
                return each  # type: ignore[no-any-return]
        session = self._session()
        for kind in {*map(type, [*session.new, *session.dirty, *session.deleted])}:
            if session.get_bind(kind).dialect is location.dialect:
                return sqlalchemy_engine.follow(session.connection({"mapper": kind}))
        return None

    def is_idle(self) -> bool:
        session = self._session()
        return session is None or not (self.loaded or session.in_transaction())

    def has_changes(self) -> bool:
        session = self._session()
        return session is not None and session.is_active and not session._is_clean()

    def refresh(self) -> None:
        session = self._session()
        # A hold can begin inside a flush, in an event's listener, and the flush needs its values.
        if self.loaded and session is not None and not session._flushing:
            for state in [*self.loaded]:
                self.expire(state)

    def expire(self, state: InstanceState[Any]) -> None:
        session: Any = state.session
        if session is self._session() and state.persistent and state not in session._deleted:
            expiry.expire(session, state, _note_loaded)
        self.loaded.discard(state)

    def is_explicit(self) -> bool:
        session = self._session()
        if session is None or (transaction := session.get_transaction()) is None:
            return False
        return transaction.origin is not SessionTransactionOrigin.AUTOBEGIN


def _follow(session: Session) -> _Session:
    if _ATTRIBUTE not in vars(session):
        vars(session)[_ATTRIBUTE] = _Session(session)
    followed: _Session = vars(session)[_ATTRIBUTE]
    return followed


def _on_transaction_create(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and not (followed := _follow(session)).is_async:
        followed.began_unchecked = Transaction.would_be_unchecked()
        followed.use()


def _on_begin(session: Session, _: SessionTransaction, connection: Connection) -> None:
    followed = _follow(session)
    if connection.dialect.is_async:  # its objects can't be read again outside the event loop
        followed.is_async = True
        return
    if (its := sqlalchemy_engine.follow(connection)) not in followed.followed:
        followed.followed.append(its)
        its.session, its.is_begun_by_session = weakref.ref(followed), _asking(followed)
    # A session connects at its first statement, which may stand inside unchecked() though the
    # session's transaction began outside.
    its.transaction.is_unchecked &= followed.began_unchecked


def _asking(followed: _Session) -> Any:
    method = weakref.WeakMethod(followed.is_explicit)
    return lambda: (is_explicit := method()) is not None and is_explicit()


def _on_transaction_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        followed = _follow(session)
        for each in followed.followed:
            each.session, each.is_begun_by_session = type(None), None
        followed.followed = []
        followed.end()


def _on_flush(session: Session, _: object) -> None:
    followed = _follow(session)
    followed.loaded.update(
        [vars(each)["_sa_instance_state"] for each in (*session.new, *session.dirty)]
    )


def _on_attach(session: Session, state: InstanceState[Any]) -> None:
    """A detached object has joined the session, with what another session had loaded."""
    if (followed := _follow(session)).is_covered() and not followed.is_async:
        followed.expire(state)
    else:
        followed.loaded.add(state)


def _note_loaded(state: InstanceState[Any], *_: object) -> None:
    if (session := state.session) is not None:
        _follow(session).loaded.add(state)


def _on_change(state: InstanceState[Any], *about: Any) -> None:
    """Some of its attributes, or all, have been read again or expired."""
    expiry.forget_old_values(state, about[-1])
    _note_loaded(state)


def _on_arguments(objects: Sequence[Any]) -> None:
    for each in objects:
        if hasattr(type(each), "_sa_class_manager"):  # it is mapped
            each = getattr(vars(each).get("_sa_instance_state"), "session", None)
        if issubclass(type(each), Session) and not (followed := _follow(each)).is_async:
            followed.use()
            for connection in followed.followed:
                connection.use()


event.listen(Session, "after_transaction_create", _on_transaction_create)
event.listen(Session, "after_begin", _on_begin)
event.listen(Session, "before_commit", lambda session: _follow(session).before_commit())
event.listen(Session, "after_transaction_end", _on_transaction_end)
event.listen(Session, "after_flush", _on_flush)
event.listen(Session, "detached_to_persistent", _on_attach, raw=True)
event.listen(Session, "persistent_to_detached", expiry.restore, raw=True)
event.listen(Session, "persistent_to_deleted", expiry.restore, raw=True)
event.listen(Mapper, "load", _note_loaded, raw=True)
event.listen(Mapper, "refresh", _on_change, raw=True)
event.listen(Mapper, "expire", _on_change, raw=True)
on_arguments(_on_arguments)
