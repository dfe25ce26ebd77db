"""One request of a Flask application."""

import weakref
from collections.abc import Callable
from typing import Any
from wsgiref.types import WSGIEnvironment

import flask
from flask.globals import request_ctx
from flask.typing import ResponseReturnValue

from userlock import UserLike

from .._http import Answer, Body, Exchange, Refusal, digest_of_bytes, digest_of_form
from . import _cookie_sessions
from ._routes import Options, flask_answers, options_for, rule_for


class FlaskExchange(Exchange[ResponseReturnValue]):
    _options: Options  # once it has a route that is covered

    def __init__(self, app: flask.Flask, environ: WSGIEnvironment) -> None:
        super().__init__(environ)
        self.body_needs_turn = True
        self._app = app
        self._request: weakref.ref[Any] | None = None
        self._is_covered = False
        self._body: Body | None = None
        self._session: Any = None
        self._session_before: dict[str, str] = {}
        self._replay: Answer | None = None
        self._response: tuple[int, Answer | None, bool] = (500, None, False)  # as `keep` takes it

    def is_serving(self, app: flask.Flask) -> bool:
        request = _context().request
        return app is self._app and (self._request is None or self._request() is request)

    def find_route(self) -> None:
        if self._request is not None:
            return
        context = _context()
        request, route = context.request, context.request.url_rule
        self._request = weakref.ref(request)
        # From Flask 3.1.3 on, reading `session` would add `Vary: Cookie` to the response.
        self._session = vars(context).get("_session", vars(context).get("session"))
        if route is None or flask_answers(route, request.method):
            self.is_exempt = True
        elif (options := options_for(self._app, route.endpoint)) is not None:
            self._options, self._is_covered, self.kwargs = options, True, request.view_args
            self.route(options.settings, rule_for(self._app, options, route, request.method))

    def dispatch(self, view: Callable[[], ResponseReturnValue]) -> ResponseReturnValue:
        def locked() -> ResponseReturnValue:
            self.kwargs = flask.request.view_args or {}
            self.lock()
            return view()

        self.find_route()
        return self.run(locked) if self._is_covered else view()

    def note_response(self, response: flask.Response) -> None:
        """A body that is complete runs no more code, and a test client would never close it."""
        is_locked, has_callbacks = bool(self.turn.leases), bool(response._on_close)
        if is_locked and response.status_code >= 400 and not response.direct_passthrough:
            response.make_sequence()  # the page of an abort() only looks like a stream
        self.body_needs_turn = (is_locked or self.is_watched) and (
            response.is_streamed or has_callbacks
        )
        if self._replay is not None:
            self._restore(response, self._replay)
        if self.runs:
            answer = None
            if not response.is_streamed:
                changes = _cookie_sessions.changes(self._session, self._session_before)
                answer = Answer(response.status, [*response.headers], response.get_data(), changes)
            self._response = (response.status_code, answer, self.asks_for_retry(response))

    def keep_response(self) -> None:
        self.keep(*self._response)

    def user(self) -> UserLike | None:
        return self._options.user()

    def changed_session(self) -> dict[str, Any] | None:
        return {**self._session} if getattr(self._session, "modified", False) else None

    def on_locked(self) -> None:
        if self._options.on_locked is not None:
            self._options.on_locked()

    def on_key(self) -> None:
        self._session_before = _cookie_sessions.digests(self._session)

    def follow_body(self) -> None:
        request = flask.request
        if "_cached_data" in vars(request):
            return
        if "stream" in vars(request):  # something has begun to read it already
            self._body = Body(request.stream, self.environ, has_own_end=True)
            vars(request)["stream"] = self._body
        else:
            self._body = Body(request.environ["wsgi.input"], self.environ)
            request.environ["wsgi.input"] = self._body

    def digest(self) -> bytes:
        request = flask.request
        is_parsed = "form" in vars(request) and (request.form or request.files)
        is_closed = is_parsed and True in [each.stream.closed for each in request.files.values()]
        if is_parsed and not (is_closed and self._body is not None):
            files = [(n, f.filename or "", f.stream) for n, f in request.files.items(multi=True)]
            return digest_of_form(self.environ, request.form.lists(), files)
        if self._body is None:
            return digest_of_bytes(self.environ, request.get_data())
        return self._body.digest(_check_size)

    def respond(self, answer: Answer) -> ResponseReturnValue:
        if answer.is_replay:
            self._replay = answer
            _cookie_sessions.apply(self._session, answer.session)
        return self._app.response_class(answer.body, answer.status, answer.headers)

    def on_refusal(self, refusal: Refusal) -> ResponseReturnValue | None:
        return self._options.on_refusal(refusal) if self._options.on_refusal else None

    def recover(self, recover: Callable[..., Any]) -> ResponseReturnValue:
        response: ResponseReturnValue = recover(**self.kwargs)
        return response

    def _restore(self, response: flask.Response, replay: Answer) -> None:
        """The kept answer has been through `after_request`, so undo what that has done again."""
        name = self._app.session_interface.get_cookie_name(self._app)
        cookies = [] if self.changed_session() is None else response.headers.getlist("Set-Cookie")
        response.status = replay.status
        response.set_data(replay.body)
        response.headers.clear()
        response.headers.extend(replay.headers)
        response.headers.extend([("Set-Cookie", c) for c in cookies if c.startswith(f"{name}=")])


def _context() -> Any:
    return request_ctx._get_current_object()  # type: ignore[attr-defined]


def _check_size(size: int) -> None:
    if (limit := flask.request.max_content_length) is not None and size > limit:
        flask.abort(413)
