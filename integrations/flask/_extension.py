"""`FlaskUserLock`, and the methods of the app that it wraps."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

import click
import flask
from flask.typing import ResponseReturnValue

from userlock import LockUsageError, Once, UserLike, UserLock
from userlock.adapter import Rules

from .._checks import check_arguments
from .._http import Refusal, Settings
from ._exchange import FlaskExchange
from ._routes import NAME, Options, audit

_WHOLE_APP = ""


class FlaskUserLock:
    """Runs each view under its user's lock from `locks`, once `init_app` has been called.

    The lock is taken after every `before_request` hook, and kept until the response is complete. A
    busy user gets a 429, and a 503 means that Redis is down. A wrong argument raises
    `LockUsageError`.

    - `user()` gives the request's user, or None if it has none yet. Code that learns who the user
      is at another time, such as a view's decorator, calls `locks.lock_request`.
    - `on_locked()` runs as soon as the lock is taken, to drop what a cache of your own has loaded.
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
        settings = Settings(locks, once, guest_cookie)
        self._options = Options(settings, Rules(rules), user, on_locked, on_refusal)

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
        if NAME not in app.extensions:
            app.extensions[NAME] = {}
            _wrap(app)
        if app.extensions[NAME].setdefault(scope, self._options) is not self._options:
            raise LockUsageError(f"{scope or app.name!r} has a FlaskUserLock already")


def _wrap(app: flask.Flask) -> None:
    """Wrap three of the app's methods, as no hook comes at the right time.

    The app's `before_request` runs before a blueprint's authentication, a teardown can run before
    a streamed body, and `send_file` skips `call_on_close`.
    """
    serve = app.wsgi_app
    real_preprocess: Callable[..., ResponseReturnValue | None] = app.preprocess_request
    real_dispatch: Callable[..., ResponseReturnValue] = app.dispatch_request

    def wsgi_app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        exchange = environ[NAME] = FlaskExchange(app, environ)
        with exchange.turn as turn:
            body = serve(environ, start_response)
            exchange.keep_response()  # only now, since a teardown may commit
            return turn.cover(body) if exchange.body_needs_turn else body

    def preprocess_request(*context: object) -> ResponseReturnValue | None:
        if (exchange := _exchange_of(app)) is None:
            return real_preprocess(*context)
        exchange.find_route()
        return exchange.run(partial(real_preprocess, *context))

    def dispatch_request(*context: object) -> ResponseReturnValue:
        if (exchange := _exchange_of(app)) is not None:
            return exchange.dispatch(partial(real_dispatch, *context))
        exchange = FlaskExchange(app, flask.request.environ)  # as in a test_request_context()
        with exchange.turn:
            return exchange.dispatch(partial(real_dispatch, *context))

    vars(app).update(
        wsgi_app=wsgi_app, preprocess_request=preprocess_request, dispatch_request=dispatch_request
    )
    flask.request_finished.connect(_note_response, app)
    app.cli.command("userlock-audit")(_print_audit)


def _exchange_of(app: flask.Flask) -> FlaskExchange | None:
    """A request that the application makes up may have a copy of another's environ."""
    exchange: FlaskExchange | None = flask.request.environ.get(NAME)
    return exchange if exchange is not None and exchange.is_serving(app) else None


def _note_response(app: flask.Flask, response: flask.Response) -> None:
    if (exchange := _exchange_of(app)) is not None:
        exchange.note_response(response)


def _print_audit() -> None:
    """List how each view is locked."""
    for name, kind in audit(flask.current_app):
        click.echo(f"{kind:<10} {name}")
