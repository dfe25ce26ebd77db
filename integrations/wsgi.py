"""The lock around any WSGI application."""

from collections.abc import Callable, Iterable
from functools import partial
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from userlock import UserLike, UserLock
from userlock.adapter import Rule, Turn

from ._checks import check_arguments
from ._http import Refusal, problem_for

__all__ = ["UserLockMiddleware"]


class UserLockMiddleware:
    """Holds the lock of `user(environ)` until the body is finished or closed.

    Put it inside the middleware that authenticates. `on_refusal(environ, error)` may give a WSGI
    application that answers in place of the 429 or 503.
    """

    def __init__(
        self,
        app: WSGIApplication,
        locks: UserLock,
        *,
        user: Callable[[WSGIEnvironment], UserLike | None],
        read_only: Callable[[WSGIEnvironment], object] = lambda environ: False,
        on_refusal: Callable[[WSGIEnvironment, Refusal], WSGIApplication | None] | None = None,
    ) -> None:
        check_arguments(locks, user, read_only=read_only, on_refusal=on_refusal)
        self._app = app
        self._label: str = getattr(app, "__name__", type(app).__name__)
        self._locks = locks
        self._user = user
        self._read_only = read_only
        self._on_refusal = on_refusal

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        rule = Rule(self._label, self._app, read_only=bool(self._read_only(environ)))
        with Turn() as turn:
            user, refuse = (
                partial(self._user, environ),
                partial(self._refuse, environ, start_response),
            )
            answer = turn.take(self._locks, rule, user, (environ,), on_refusal=refuse)
            if turn.refused:
                return answer or []
            body = self._app(environ, start_response)
            return turn.cover(body) if turn.leases else body

    def _refuse(
        self, environ: WSGIEnvironment, start_response: StartResponse, refusal: Refusal
    ) -> Iterable[bytes]:
        if self._on_refusal and (app := self._on_refusal(environ, refusal)) is not None:
            return app(environ, start_response)
        status, headers, body = problem_for(refusal)
        start_response(f"{status.value} {status.phrase}", list(headers.items()))
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]
