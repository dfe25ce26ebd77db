"""Follows the sessions that Django keeps on the server."""

import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from django.contrib.sessions.backends.base import SessionBase
from django.core.signals import request_finished, request_started

from .server_sessions import LockState, ServerSession

# The state of the request that is being served, and then its sessions. None outside a request.
_sessions: ContextVar[list[LockState] | None] = ContextVar("userlock.sessions", default=None)


class _Session(ServerSession):
    def __init__(self, session: Any, data: Mapping[str, Any], so_far: LockState) -> None:
        super().__init__(data, so_far)
        self._session = weakref.ref(session)

    def data(self) -> dict[str, Any] | None:
        return getattr(self._session(), "_session_cache", None)

    def load(self) -> Mapping[str, Any] | None:
        session = self._session()
        if session is None or not (key := session.session_key):
            return None
        fresh: Mapping[str, Any] = session.load()
        # The last holder may have given it a new key, whose cookie this request must not delete.
        is_gone, session._session_key = session.session_key is None, key
        return None if is_gone else fresh

    def save(self, must_create: bool = False) -> None:
        session = self._session()
        if must_create or session.session_key is None or self.prepare_to_save():  # type: ignore[union-attr]
            type(session).save(session, must_create)  # type: ignore[union-attr]
            self.note_saved()


def _get_session(session: Any) -> Any:
    is_loaded = "_session_cache" in vars(session)
    data = session._get_session()
    is_on_server = not type(session).__module__.endswith(".signed_cookies")
    if not is_loaded and is_on_server and (sessions := _sessions.get()) is not None:
        sessions.append(followed := _Session(session, data, sessions[0]))
        vars(session)["save"] = followed.save
    return data


def _state_of(session: Any) -> dict[str, Any]:
    """A copy or a pickle of it is not followed."""
    return {name: value for name, value in vars(session).items() if name != "save"}


def _on_request_started(**_: object) -> None:
    _on_request_finished()  # in case the server has not closed the last response
    _sessions.set([LockState()])


def _on_request_finished(**_: object) -> None:
    for each in _sessions.get() or ():
        each.finish()
    _sessions.set(None)


SessionBase._session = property(_get_session)  # type: ignore[attr-defined]
SessionBase.__getstate__ = _state_of  # type: ignore[method-assign, assignment]
request_started.connect(_on_request_started)
request_finished.connect(_on_request_finished)
