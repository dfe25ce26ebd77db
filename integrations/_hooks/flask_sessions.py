"""Follows the sessions that Flask-Session keeps on the server."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib import import_module
from typing import Any

import flask

from userlock.adapter import Transaction

from .server_sessions import ServerSession

_ATTRIBUTE = "_userlock"

_interface: Any = import_module("flask_session.base").ServerSideSessionInterface
_real_open, _real_save = _interface.open_session, _interface.save_session


class _Session(ServerSession):
    def __init__(self, session: Any, request: Any, open_again: Callable[[], Any]) -> None:
        super().__init__(session)
        self._request_object = request
        self._session = weakref.ref(session)
        self._first_id = session.sid
        self._open_again = open_again
        self.context_id = _context_id()

    def data(self) -> dict[str, Any] | None:
        session: dict[str, Any] | None = self._session()
        return session

    def is_saved_soon(self) -> bool:
        return not getattr(self._request_object.url_rule, "websocket", False)

    def load(self) -> Mapping[str, Any] | None:
        # After a login has given it a new id, the request's cookie names nothing.
        is_same = getattr(self._session(), "sid", None) == self._first_id
        return dict(dict.items(self._open_again())) if is_same else None


@wraps(_real_open)
def _open_session(self: Any, app: Any, request: Any) -> Any:
    session = _real_open(self, app, request)
    followed = _Session(session, request, partial(_real_open, self, app, request))
    vars(session)[_ATTRIBUTE] = vars(request)[_ATTRIBUTE] = followed
    return session


@wraps(_real_save)
def _save_session(self: Any, app: Any, session: Any, response: Any) -> None:
    followed = vars(session).get(_ATTRIBUTE)
    if followed is not None and not followed.prepare_to_save():
        response.vary.update(["Cookie"] * session.accessed)
        return
    with Transaction.unchecked():  # as Django's, it may be kept in the database
        _real_save(self, app, session, response)
    if followed is not None:
        followed.note_saved()


def _on_teardown(*_: object, **__: object) -> None:
    followed = getattr(flask.request, _ATTRIBUTE, None)
    # A copy of the context, as for another thread, is torn down while the request goes on.
    if followed is not None and followed.context_id in (None, _context_id()):
        followed.finish()


def _context_id() -> int | None:
    context: Any = flask.globals.request_ctx
    return id(context._get_current_object()) if flask.has_request_context() else None


_interface.open_session, _interface.save_session = _open_session, _save_session
flask.request_tearing_down.connect(_on_teardown)
