"""The lock around every event of a python-socketio or Flask-SocketIO server."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from socketio import Server
from socketio.exceptions import ConnectionRefusedError as ConnectionRefused

from userlock import (
    AnswerLost,
    KeyReused,
    LockUsageError,
    Once,
    UserLike,
    UserLock,
    locking,
    read_only,
)
from userlock.adapter import BadKey, Rule, Rules, Transport, Turn

from ._checks import check_arguments
from ._http import Refusal
from ._socketio_handlers import Handler, flasks_handler, handler_for, handlers_of
from .http import problem_for

__all__ = ["SocketIOUserLock", "audit"]

_ATTRIBUTE = "_userlock"

# What the server's own events get, unless a rule or a marker says otherwise.
_DEFAULTS = {
    "connect": read_only(lambda: None),  # this is the login, so the user is not known yet
    "disconnect": locking(wait=120)(lambda: None),  # no client is left to try again
}


class SocketIOUserLock:
    """Runs each event of a Socket.IO server under its user's lock from `locks`.

    A refused event is acknowledged with `{"error": document}`, which holds the problem document
    that HTTP would send. A wrong argument raises `LockUsageError`.

    - `user(sid)` gives the event's user, or None if it is anonymous and needs no lock. In
      Flask-SocketIO it runs in the event's request context. It is not asked at `connect`.
    - `on_refusal(sid, error)` may give an acknowledgement of your own for a refused event.
    - `once` is a function of a handler's arguments that gives the event's key, or a `Once` that has
      one. It applies to the handlers that have no `once` of their own.
    - `rules` maps globs over names, such as "/ buy" for the event "buy" in the namespace "/", to
      `read_only` or `locking(...)`.
    """

    def __init__(
        self,
        locks: UserLock,
        *,
        user: Callable[[str], UserLike | None],
        on_refusal: Callable[[str, Refusal], object] | None = None,
        once: Once | Callable[..., object] | None = None,
        rules: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        check_arguments(locks, user, on_refusal=on_refusal)
        if once is not None and locks.database is None:
            raise LockUsageError("once needs a UserLock that has a database, for its receipts")
        self._default = locking(once=once)(lambda: None)
        self._rules = Rules(rules)
        self._locks = locks
        self._user = user
        self._on_refusal = on_refusal

    def init_app(self, server: Any) -> None:
        """Lock the events of a `socketio.Server` or a `flask_socketio.SocketIO`, later ones too."""
        if not isinstance(server, Server) and not _is_flasks(server):
            raise LockUsageError(
                "init_app needs a blocking socketio.Server or a flask_socketio.SocketIO, "
                f"not {type(server).__name__}"
            )
        if (earlier := vars(server).get(_ATTRIBUTE)) is self:
            return  # an app factory has run again
        if earlier or hasattr(getattr(server, "server", None), _ATTRIBUTE):
            raise LockUsageError("this server has a SocketIOUserLock already")
        if isinstance(server, Server):
            self._hook_server(server, skips_flasks=False)
        else:
            self._hook_flask(server)

    def _hook_server(self, server: Any, *, skips_flasks: bool) -> None:
        """The library has no middleware, but every event passes through this one method."""
        trigger = server._trigger_event

        def locked(event: Any, namespace: str, sid: str, *data: Any) -> Any:
            call = partial(trigger, event, namespace, sid, *data)
            found = handler_for(server, event, namespace, (sid, *data))
            if found is None or (skips_flasks and found[0].is_flasks):
                return call()
            with Turn(is_new_request=True) as turn:
                return self._serve(turn, *found, sid, [namespace, event, *data], call)

        vars(server).update({"_trigger_event": locked, _ATTRIBUTE: self})

    def _hook_flask(self, extension: Any) -> None:
        """The lock is taken inside the request context, and is kept through its teardown."""
        handle, init_app = extension._handle_event, extension.init_app

        def locked(function: Any, event: str, namespace: str, sid: str, *data: Any) -> Any:
            handler = flasks_handler(extension.server, function, event, namespace)

            def serve(*args: Any) -> Any:
                message = [namespace, event, *args]
                return self._serve(turn, handler, args, sid, message, partial(function, *args))

            with Turn(is_new_request=True) as turn:
                return handle(serve, event, namespace, sid, *data)

        def init_and_hook(*args: Any, **kwargs: Any) -> None:
            init_app(*args, **kwargs)  # which makes a new server
            self._hook_server(extension.server, skips_flasks=True)

        vars(extension).update({"_handle_event": locked, "init_app": init_and_hook})
        vars(extension)[_ATTRIBUTE] = self
        if extension.server is not None:
            self._hook_server(extension.server, skips_flasks=True)

    def _serve(
        self,
        turn: Turn,
        handler: Handler,
        args: tuple[Any, ...],
        sid: str,
        message: list[Any],
        call: Callable[[], Any],
    ) -> Any:
        user, refuse = partial(self._user, sid), partial(self._refuse, handler, sid)
        answer = turn.take(self._locks, self._rule_for(handler), user, args, on_refusal=refuse)
        if turn.refused:
            return answer
        # The message is compared and not the arguments, as a client that reconnects has a new sid.
        transport = Transport(None, handler.name, lambda: None, partial(_bytes_of, message), None)
        try:
            run = turn.start_run(transport)
        except (BadKey, AnswerLost, KeyReused) as error:
            return _failure(handler, error)
        if run is None:
            return call()
        if run.is_replay:
            return run.answer
        try:
            result = run.recover(*args) if run.recover else call()
            run.keep(result)
            return result
        finally:
            run.end()  # before Flask-SocketIO's error handler, whose writes are no part of the run

    def _refuse(self, handler: Handler, sid: str, refusal: Refusal) -> object:
        answer = self._on_refusal(sid, refusal) if self._on_refusal else None
        # To a connect handler's caller, any answer but False would accept the client.
        return (
            _failure(handler, refusal) if answer is None or handler.event == "connect" else answer
        )

    def _rule_for(self, handler: Handler) -> Rule:
        function = handler.function
        owner = [type(function.__self__)] if inspect.ismethod(function) else []
        default = _DEFAULTS.get(handler.event, self._default)
        return Rule(handler.name, default, *self._rules.marked(handler.name), *owner, function)


def audit(server: Any) -> list[tuple[str, str]]:
    """List how each event of a `socketio.Server` or a `flask_socketio.SocketIO` is locked.

    Each line is a name such as "/ buy", and "locked", "scoped", "read-only" or "unlocked". At the
    end comes each of `rules` that has no effect, as an "unmatched rule" or a "shadowed rule".
    """
    inner = server.server if _is_flasks(server) else server
    if not isinstance(inner, Server):
        raise LockUsageError("audit needs a socketio.Server, or a SocketIO after its init_app")
    lock: SocketIOUserLock | None = getattr(inner, _ATTRIBUTE, None)
    found = sorted(
        (each.name, lock._rule_for(each).kind if lock else "unlocked")
        for each in handlers_of(inner)
    )
    return found + (lock._rules.unmatched(name for name, _ in found) if lock else [])


def _is_flasks(server: object) -> bool:
    names = [(kind.__module__, kind.__name__) for kind in type(server).__mro__]
    return ("flask_socketio", "SocketIO") in names


def _failure(handler: Handler, error: Exception) -> dict[str, Any]:
    document = json.loads(problem_for(error).body)
    if handler.event == "connect":
        raise ConnectionRefused(document["detail"], document)
    return {"error": document}


def _bytes_of(message: list[Any]) -> bytes:
    try:
        return json.dumps(message, sort_keys=True, default=repr).encode()
    except RecursionError:
        raise BadKey("this event has a key, and is nested too deeply to compare") from None
