"""Follows SQLAlchemy's sessions: what each has loaded, and what it has yet to flush."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

from . import sqlalchemy_engine  # first, as it refuses a version that is too old

# isort: split
from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import (
    InstanceState,
    Mapper,
    PassiveFlag,
    Session,
    SessionTransaction,
    SessionTransactionOrigin,
)
from sqlalchemy.orm.exc import ObjectDeletedError

from userlock.adapter import BaseConnection, BaseSession, Transaction, UnitOfWork, on_arguments

from . import sqlalchemy_attributes as attributes
from . import sqlalchemy_expiry as expiry

MOST_RESTORED = 16  # objects, as each further hold has to expire those again

_ATTRIBUTE = "_userlock"


class _Session(BaseSession):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session: Any = weakref.ref(session)
        self.followed: list[Any] = []  # the connections of its transaction
        self.began_unchecked = self.is_async = self._has_warned = False
        # Once a hold has expired everything, only these need expiring again. So a hold's cost does
        # not grow with the session, and a session that meets no hold pays next to nothing.
        self.loaded: weakref.WeakSet[InstanceState[Any]] | None = None
        self.attached: list[InstanceState[Any]] = []  # by the add() that is under way
        self.arguments: list[InstanceState[Any]] = []  # of the guard that is about to take a lock
        self._expired: list[InstanceState[Any]] = []  # of those, or by the session's first hold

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
        return session is None or not (session.identity_map or session.in_transaction())

    def has_changes(self) -> bool:
        session = self._session()
        return session is not None and session.is_active and not session._is_clean()

    def refresh(self) -> None:
        session, self._expired = self._session(), []
        # A hold can begin in an event's listener, inside a flush or after a commit. The objects
        # can't be read again there, and a flush needs their values.
        if session is None or not session.is_active or session._flushing:
            return
        loaded = session.identity_map.all_states() if self.loaded is None else [*self.loaded]
        if loaded and True in [each.is_streaming_from_mysql() for each in self.followed]:
            self._warn_of_stream()
            return
        arguments, self.arguments = self.arguments, []
        wanted = loaded if self.loaded is None else arguments
        self._expired = [each for each in wanted[:MOST_RESTORED] if not expiry.is_expired(each)]
        self.loaded = weakref.WeakSet() if self.loaded is None else self.loaded
        for state in loaded:
            self.expire(state)
        # A pydantic model, as of SQLModel, is dumped from its dictionary, without loading anything.
        for state in [each for each in self._expired if hasattr(each.class_, "model_dump")]:
            with suppress(ObjectDeletedError):
                expiry.load_columns(state)

    def after_hold(self) -> None:
        """A serializer that reads an object's dictionary would miss the values that are expired."""
        expired, self._expired = self._expired, []
        for state in filter(expiry.is_expired, expired):
            expiry.restore(state)
            self.note_loaded(state)

    def expire(self, state: InstanceState[Any]) -> None:
        session: Any = state.session
        if session is self._session() and state.persistent and state not in session._deleted:
            expiry.expire(session, state, _note_loaded)
        if self.loaded is not None:
            self.loaded.discard(state)

    def note_loaded(self, state: InstanceState[Any]) -> None:
        if self.loaded is not None:
            self.loaded.add(state)

    def _warn_of_stream(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("userlock").warning(
                "a session is streaming rows from MySQL, so its objects can't be read again under "
                "the lock; load what the hold needs through another session"
            )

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
    for state in [*session._new, *session._dirty_states]:
        followed.note_loaded(state)
        attributes.note_saved(state)
        expiry.note_flush(state)


def _on_attach(session: Session, state: InstanceState[Any]) -> None:
    """A detached object has joined the session, with what another session had loaded."""
    (followed := _follow(session)).note_loaded(state)
    if followed.is_covered() and not followed.is_async:
        followed.attached.append(state)


def _expiring_attached(real: Callable[..., Any]) -> Callable[..., Any]:
    """Only once the method has followed the object's relationships, which must still be loaded."""

    @wraps(real)
    def attach(session: Session, *args: Any, **kwargs: Any) -> Any:
        result = real(session, *args, **kwargs)
        if (followed := vars(session).get(_ATTRIBUTE)) is not None and followed.attached:
            attached, followed.attached = followed.attached, []
            for state in attached if followed.is_covered() and not session._flushing else ():
                followed.expire(state)
        return result

    return attach


def _finding_only_what_exists(real: Callable[..., Any]) -> Callable[..., Any]:
    """`get` must not give an object from its session if the last holder has deleted its row."""

    @wraps(real)
    def identity_lookup(session: Any, *args: Any, **kwargs: Any) -> Any:
        found = real(session, *args, **kwargs)
        state = getattr(found, "_sa_instance_state", None)
        passive = kwargs.get("passive", PassiveFlag.PASSIVE_OFF)
        if state is not None and expiry.is_expired(state) and passive & PassiveFlag.SQL_OK:
            try:
                expiry.load_columns(state, passive)
            except ObjectDeletedError:
                session._remove_newly_deleted([state])
                return None
        return found

    return identity_lookup


def _note_loaded(state: InstanceState[Any]) -> None:
    if (session := state.session) is not None:
        _follow(session).note_loaded(state)


def _on_load(state: InstanceState[Any], context: Any) -> None:
    if context is None:  # merge() has made it
        _note_loaded(state)
        return
    attributes.note_loaded(state, context, attributes.attributes_of(state.mapper).containers)
    _follow(context.session).note_loaded(state)


def _on_refresh(state: InstanceState[Any], context: Any, keys: Any) -> None:
    containers = attributes.attributes_of(state.mapper).containers
    if context is None:
        expiry.note_updated(state, keys or ())
    elif not hasattr(context, "query"):  # a composite has been built from its columns
        return
    else:
        containers -= expiry.note_read_again(state, keys)
        attributes.note_loaded(state, context, containers.intersection(keys or containers))
    _note_loaded(state)


def _on_expire(state: InstanceState[Any], keys: Any) -> None:
    expiry.forget_old_values(state, keys)
    _note_loaded(state)


def _on_leave(_: Session, state: InstanceState[Any]) -> None:
    """The object can no longer be read again, as it has left the session or has no row."""
    expiry.restore(state)


def _units_in(objects: Sequence[Any]) -> Iterator[UnitOfWork]:
    for each in objects:
        is_mapped = hasattr(type(each), "_sa_class_manager")
        state = vars(each).get("_sa_instance_state") if is_mapped else None
        session = each if state is None else state.session
        if issubclass(type(session), Session) and not (followed := _follow(session)).is_async:
            if state is not None and len(followed.arguments) < MOST_RESTORED:
                followed.arguments.append(state)
            yield followed
            yield from followed.followed


_session_class: Any = Session
_session_class._save_or_update_state = _expiring_attached(_session_class._save_or_update_state)
_session_class.merge = _expiring_attached(_session_class.merge)
_session_class._identity_lookup = _finding_only_what_exists(_session_class._identity_lookup)
event.listen(Session, "after_transaction_create", _on_transaction_create)
event.listen(Session, "after_begin", _on_begin)
event.listen(Session, "before_commit", lambda session: _follow(session).before_commit())
event.listen(Session, "after_transaction_end", _on_transaction_end)
event.listen(Session, "after_flush", _on_flush)
event.listen(Session, "detached_to_persistent", _on_attach, raw=True)
for _leaving in ("persistent_to_detached", "persistent_to_deleted", "persistent_to_transient"):
    event.listen(Session, _leaving, _on_leave, raw=True)
event.listen(Mapper, "load", _on_load, raw=True)
event.listen(Mapper, "refresh", _on_refresh, raw=True)
event.listen(Mapper, "expire", _on_expire, raw=True)
event.listen(Mapper, "pickle", expiry.leave_out_loaders, raw=True)
on_arguments(_units_in)
