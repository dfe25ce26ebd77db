"""Finds the handlers of a python-socketio server, by the names that rules and audits use."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Handler(NamedTuple):
    namespace: str  # as it was registered, so either may be "*"
    event: str
    function: Any
    is_flasks: bool = False  # Flask-SocketIO calls it, inside a request context

    @property
    def name(self) -> str:
        return f"{self.namespace} {self.event}"


def handlers_of(server: Any) -> Iterator[Handler]:
    for namespace, events in server.handlers.items():
        for event, function in events.items():
            yield _registered(namespace, event, function)
    for owner in server.namespace_handlers.values():
        for attribute in dir(owner):
            if attribute.startswith("on_") and callable(getattr(owner, attribute)):
                yield _method(owner, attribute.removeprefix("on_"))
        if _dispatches_itself(owner):
            yield Handler(owner.namespace, "*", owner.trigger_event)


def handler_for(
    server: Any, event: Any, namespace: str, args: tuple[Any, ...]
) -> tuple[Handler, tuple[Any, ...]] | None:
    """The handler that the server will call for this event, and its arguments."""
    function, given = server._get_event_handler(event, namespace, args)
    if function is not None:
        places = [(n, e) for n in (namespace, "*") for e in (event, "*")]
        place = next((n, e) for n, e in places if server.handlers.get(n, {}).get(e) is function)
        return _registered(*place, function), given
    owner, given = server._get_namespace_handler(namespace, args)
    if owner is not None and hasattr(owner, f"on_{event}"):
        return _method(owner, event), given
    if owner is not None and _dispatches_itself(owner):
        name = event if event in server.reserved_events else "*"
        return Handler(owner.namespace, name, owner.trigger_event), (event, *given)
    return None


def flasks_handler(server: Any, function: Any, event: str, namespace: str) -> Handler:
    """Flask-SocketIO passes on the client's namespace, also to a handler of all namespaces."""
    is_own = event in server.handlers.get(namespace, {}) or namespace in server.namespace_handlers
    return Handler(namespace if is_own else "*", event, function, is_flasks=True)


def _registered(namespace: str, event: str, function: Any) -> Handler:
    is_flasks = _package_of(function) == "flask_socketio"
    return Handler(namespace, event, function.__wrapped__ if is_flasks else function, is_flasks)


def _method(owner: Any, event: str) -> Handler:
    is_flasks = _package_of(owner.trigger_event) == "flask_socketio"
    return Handler(owner.namespace, event, getattr(owner, f"on_{event}"), is_flasks)


def _dispatches_itself(owner: Any) -> bool:
    return _package_of(owner.trigger_event) not in ("socketio", "flask_socketio")


def _package_of(function: Any) -> object:
    """Where its code is from. `functools.wraps` changes `__module__`, but not this."""
    return getattr(function, "__globals__", {}).get("__package__")
