"""Which lock and which rule each route has, and the audit that lists them."""

from collections.abc import Callable
from typing import NamedTuple

import flask
from flask.typing import ResponseReturnValue
from flask.views import MethodView
from werkzeug.routing import Rule as Route

from userlock import UserLike, read_only
from userlock.adapter import Rule, Rules

from .._http import METHODS, Refusal, Settings, audit_lines

NAME = "userlock"


class Options(NamedTuple):
    """The arguments of one `FlaskUserLock`."""

    settings: Settings
    rules: Rules
    user: Callable[[], UserLike | None]
    on_locked: Callable[[], object] | None
    on_refusal: Callable[[Refusal], ResponseReturnValue | None] | None


def audit(app: flask.Flask) -> list[tuple[str, str]]:
    """List how each view of `app` is locked, as `flask userlock-audit` prints it.

    Each line is a name such as "POST /buy", and "locked", "scoped", "read-only" or "unlocked". A
    route that serves every method has "*" for it, and a further line for each method that is
    locked differently. HEAD has a line only if it differs from GET, or has a handler of its own. A
    WebSocket route is "websocket": its connection takes no lock, so each message needs a guard.

    At the end comes each of `rules` that has no effect, as an "unmatched rule" or a "shadowed
    rule".
    """
    found = []
    names: dict[Rules, list[str]] = {each.rules: [] for each in _scopes_of(app).values()}
    for route in app.url_map.iter_rules():
        if route.endpoint not in app.view_functions:
            continue  # a redirect, or a rule that only builds URLs
        options = options_for(app, route.endpoint)
        methods = [m for m in route.methods or ["*", *METHODS] if not flask_answers(route, m)]
        kinds = {m: _kind_of(app, options, route, m) for m in methods}
        found += audit_lines(route.rule, kinds)
        view_class = getattr(app.view_functions[route.endpoint], "view_class", None)
        if hasattr(view_class, "head") and "GET" in kinds and kinds["GET"] == kinds.get("HEAD"):
            found.append((f"HEAD {route.rule}", kinds["HEAD"]))
        if options:
            names[options.rules] += [
                f"{method} {route.rule}" for method in methods if method != "*"
            ]
    useless = [line for rules in names for line in rules.unmatched(names[rules])]
    return sorted(found) + useless


def _scopes_of(app: flask.Flask) -> dict[str, Options]:
    """By the name of the blueprint that they cover, or "" for the whole app."""
    scopes: dict[str, Options] = app.extensions.get(NAME, {})
    return scopes


def options_for(app: flask.Flask, endpoint: str) -> Options | None:
    scopes = _scopes_of(app)
    scope = endpoint.rpartition(".")[0]
    while scope and scope not in scopes:
        scope = scope.rpartition(".")[0]
    return scopes.get(scope)


def rule_for(app: flask.Flask, options: Options, route: Route, method: str) -> Rule:
    endpoint, by_rules = route.endpoint, options.rules.marked(f"{method} {route.rule}")
    view = app.view_functions[endpoint]
    if route.websocket:  # it is one request for as long as the connection lasts
        return Rule(endpoint, view, read_only=True)
    if (view_class := getattr(view, "view_class", None)) is None:
        blueprint, _, name = endpoint.rpartition(".")
        owner = app.blueprints.get(blueprint, app)
        return Rule(
            endpoint, *by_rules, view, read_only=name == "static" and owner.has_static_folder
        )
    marked = [view_class, view, view_class.dispatch_request]
    if issubclass(view_class, MethodView):
        # A subclass may add a method that writes, so it inherits no @read_only for all of them.
        if read_only in view_class.decorators and "decorators" not in vars(view_class):
            marked.remove(view)
        if "dispatch_request" not in vars(view_class) and Rule("", marked[-1]).kind == "read-only":
            marked.pop()
        name = "get" if method == "HEAD" and not hasattr(view_class, "head") else method.lower()
        marked += [getattr(view_class, name)] if hasattr(view_class, name) else []
    return Rule(endpoint, *by_rules, *marked)


def flask_answers(route: object, method: str) -> bool:
    return method == "OPTIONS" and getattr(route, "provide_automatic_options", False)


def _kind_of(app: flask.Flask, options: Options | None, route: Route, method: str) -> str:
    if options is None:
        return "unlocked"
    return "websocket" if route.websocket else rule_for(app, options, route, method).kind
