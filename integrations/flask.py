"""The lock around every view of a Flask application or blueprint."""

import io
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

import click
import flask
from flask.typing import ResponseReturnValue
from flask.views import MethodView
from werkzeug.routing import Rule as Route

from userlock import LockUsageError, Once, UserLike, UserLock, read_only
from userlock.adapter import Rule, Rules, Run, Turn

from . import _idempotency
from ._checks import check_arguments, check_once
from ._fingerprint import Fingerprint
from ._guests import check_cookie_name, user_or_guest
from ._http import METHODS, Refusal, audit_lines, problem_for
from ._idempotency import Answer

__all__ = ["FlaskUserLock", "audit"]

_NAME = "userlock"
_WHOLE_APP = ""


class FlaskUserLock:
    """Runs each view under its user's lock from `locks`, once `init_app` has been called.

    The lock is taken after every `before_request` hook, and kept until the response is complete. A
    busy user gets a 429, and a 503 means that Redis is down. A wrong argument raises
    `LockUsageError`.

    - `user()` gives the request's user, or None if it is anonymous and needs no lock.
    - `on_locked()` runs between the lock and the view, to drop what the hooks have loaded, as
      `db.session.rollback` does.
    - `on_refusal(error)` may give a response in place of the 429 or 503.
    - `once` makes a request that repeats an `Idempotency-Key` get the first one's response. It is
      True or a `Once`, and needs a lock that has a `database`.
    - `guest_cookie` names a cookie under which a request without a user is locked.
    - `rules` maps globs over the names that `audit` gives to `read_only` or `locking(...)`.
    """

    def __init__(
        self,
        locks: UserLock,
        *,
        user: Callable[[], UserLike | None],
        on_locked: Callable[[], object] | None = None,
        on_refusal: Callable[[Refusal], ResponseReturnValue | None] | None = None,
        once: Once | bool = False,
        guest_cookie: str | None = None,
        rules: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        check_arguments(locks, user, on_locked=on_locked, on_refusal=on_refusal)
        self._once = check_once(locks, once)
        check_cookie_name(guest_cookie)
        self._guest_cookie = guest_cookie
        self._rules = Rules(rules)
        self._locks = locks
        self._user = user
        self._on_locked = on_locked
        self._on_refusal = on_refusal

    def init_app(self, target: flask.Flask | flask.Blueprint) -> None:
        """Lock all the views of an app or a blueprint, also those that are added later.

        A blueprint's lock wins over its app's. It raises `LockUsageError` if `target` has another
        `FlaskUserLock` already.
        """
        if isinstance(target, flask.Blueprint):
            target.record(lambda s: self._cover(s.app, f"{s.name_prefix}.{s.name}".lstrip(".")))
        else:
            self._cover(target, _WHOLE_APP)

    def _cover(self, app: object, scope: str) -> None:
        if not isinstance(app, flask.Flask):
            raise LockUsageError(f"init_app needs a Flask app or blueprint, not {app!r}")
        if _NAME not in app.extensions:
            app.extensions[_NAME] = _ChokePoint(app)
        if app.extensions[_NAME].scopes.setdefault(scope, self) is not self:
            raise LockUsageError(f"{scope or app.name!r} has a FlaskUserLock already")

    def _take(self, turn: Turn, rule: Rule) -> ResponseReturnValue | None:
        arguments = flask.request.view_args
        answer = turn.take(
            self._locks, rule, self._user_or_guest, (), arguments, on_refusal=self._refuse
        )
        if turn.leases and self._on_locked and not turn.refused:
            self._on_locked()
        return answer

    def _user_or_guest(self) -> UserLike | None:
        return user_or_guest(self._user(), self._locks, self._guest_cookie, flask.request.environ)

    def _refuse(self, refusal: Refusal) -> ResponseReturnValue:
        if self._on_refusal and (response := self._on_refusal(refusal)) is not None:
            return response
        status, headers, body = problem_for(refusal)
        return body, status.value, headers


def audit(app: flask.Flask) -> list[tuple[str, str]]:
    """List how each view of `app` is locked, as `flask userlock-audit` prints it.

    Each line is a name such as "POST /buy", and "locked", "scoped", "read-only" or "unlocked". A
    route that serves every method has "*" for it, and a further line for each method that is
    locked differently. HEAD has a line only if it differs from GET, or has a handler of its own.

    At the end comes each of `rules` that has no effect, as an "unmatched rule" or a "shadowed
    rule".
    """
    found = []
    names: dict[FlaskUserLock, list[str]] = {lock: [] for lock in _scopes_of(app).values()}
    for route in app.url_map.iter_rules():
        if route.endpoint not in app.view_functions:
            continue  # a redirect, or a rule that only builds URLs
        lock = _lock_for(app, route.endpoint)
        methods = [m for m in route.methods or ["*", *METHODS] if not _flask_answers(route, m)]
        kinds = {m: _rule_for(app, lock, route, m).kind if lock else "unlocked" for m in methods}
        found += audit_lines(route.rule, kinds)
        view_class = getattr(app.view_functions[route.endpoint], "view_class", None)
        if hasattr(view_class, "head") and "GET" in kinds and kinds["GET"] == kinds.get("HEAD"):
            found.append((f"HEAD {route.rule}", kinds["HEAD"]))
        if lock:
            names[lock] += [f"{method} {route.rule}" for method in methods if method != "*"]
    useless = [line for lock in names for line in lock._rules.unmatched(names[lock])]
    return sorted(found) + useless


@dataclass
class _Exchange:
    turn: Turn
    body_needs_lock: bool = True
    run: Run | None = None
    answer: Answer | None = None  # for that run to keep


class _ChokePoint:
    """Wraps two of the app's methods, as no hook is late enough.

    The app's `before_request` runs before a blueprint's authentication, a teardown can run before
    a streamed body, and `send_file` skips `call_on_close`.
    """

    def __init__(self, app: flask.Flask) -> None:
        self.scopes: dict[str, FlaskUserLock] = {}
        self._app = app
        self._serve = app.wsgi_app
        self._dispatch: Callable[..., ResponseReturnValue] = app.dispatch_request
        vars(app).update(wsgi_app=self._serve_in_turn, dispatch_request=self._dispatch_locked)
        flask.request_finished.connect(_note_response, app)
        app.cli.command("userlock-audit")(_print_audit)

    def _serve_in_turn(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        with Turn() as turn:
            exchange = environ[_NAME] = _Exchange(turn)
            body = self._serve(environ, start)
            # Only now, since a teardown may commit, and frees the view's connection.
            if exchange.run is not None and not exchange.run.is_replay:
                _idempotency.keep(exchange.run, exchange.answer)
            return turn.cover(body) if exchange.body_needs_lock else body

    def _dispatch_locked(self, *context: object) -> ResponseReturnValue:
        request = flask.request
        route = request.url_rule
        lock = route and _lock_for(self._app, route.endpoint)
        if not route or not lock or _flask_answers(route, request.method):
            return self._dispatch(*context)
        rule = _rule_for(self._app, lock, route, request.method)
        exchange = request.environ.get(_NAME)  # None in a test_request_context()
        with Turn() if exchange is None else nullcontext(exchange.turn) as turn:
            if (refusal := lock._take(turn, rule)) is not None:
                return refusal
            run, answer = _idempotency.start(turn, lock._once, request.environ, _add_body)
            if exchange is not None:
                exchange.run = run
            if answer is not None:
                return self._app.response_class(answer.body, answer.status, answer.headers)
            if run is not None and run.recover is not None:
                recovered: ResponseReturnValue = run.recover(**request.view_args or {})
                return recovered
            return self._dispatch(*context)


def _add_body(fingerprint: Fingerprint) -> None:
    request = flask.request
    if "form" in vars(request) and (request.form or request.files):
        files = request.files.items(multi=True)
        fingerprint.add_form(
            request.form.lists(), [(n, f.filename or "", f.stream) for n, f in files]
        )
    elif cached := vars(request).get("_cached_data"):
        fingerprint.add_body(io.BytesIO(cached).read).close()
    else:
        request.environ["wsgi.input"] = fingerprint.add_body(request.stream.read)
        del request.stream  # the view may set another limit before it makes its own


def _note_response(_: flask.Flask, response: flask.Response) -> None:
    """A body that is complete runs no more code, and a test client would never close it."""
    if exchange := flask.request.environ.get(_NAME):
        is_locked, has_callbacks = bool(exchange.turn.leases), bool(response._on_close)
        if is_locked and response.status_code >= 400 and not response.direct_passthrough:
            response.make_sequence()  # the page of an abort() only looks like a stream
        exchange.body_needs_lock = is_locked and (response.is_streamed or has_callbacks)
        if exchange.run is not None and exchange.run.is_replay:
            # The kept answer has been through after_request, so undo what that has done again.
            response.status, headers, body = exchange.run.answer
            response.set_data(body)
            response.headers.clear()
            response.headers.extend(headers)
        elif exchange.run is not None and not response.is_streamed:
            exchange.answer = Answer(response.status, [*response.headers], response.get_data())


def _scopes_of(app: flask.Flask) -> dict[str, FlaskUserLock]:
    return app.extensions[_NAME].scopes if _NAME in app.extensions else {}


def _lock_for(app: flask.Flask, endpoint: str) -> FlaskUserLock | None:
    scopes = _scopes_of(app)
    scope = endpoint.rpartition(".")[0]
    while scope and scope not in scopes:
        scope = scope.rpartition(".")[0]
    return scopes.get(scope)


def _rule_for(app: flask.Flask, lock: FlaskUserLock, route: Route, method: str) -> Rule:
    endpoint, by_rules = route.endpoint, lock._rules.marked(f"{method} {route.rule}")
    view = app.view_functions[endpoint]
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


def _flask_answers(route: object, method: str) -> bool:
    return method == "OPTIONS" and getattr(route, "provide_automatic_options", False)


def _print_audit() -> None:
    """List how each view is locked."""
    for name, kind in audit(flask.current_app):
        click.echo(f"{kind:<10} {name}")
