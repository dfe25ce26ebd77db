"""The lock around any WSGI application."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from userlock import Once, UserLike, UserLock
from userlock.adapter import Rule

from ._checks import check_arguments
from ._http import MAX_BODY, Answer, Body, Exchange, Refusal, Settings

__all__ = ["UserLockMiddleware"]


class UserLockMiddleware:
    """Runs `app` under each user's lock from `locks`, until the body is finished or closed.

    Put it inside the middleware that authenticates, or have `app` call `locks.lock_request`. A busy
    user gets a 429, and a 503 means that Redis is down. A wrong argument raises `LockUsageError`.

    - `user(environ)` gives the request's user, or None if it is anonymous and needs no lock.
    - `read_only(environ)` says whether the request may run without the lock.
    - `on_refusal(environ, error)` may give a WSGI application that answers in place of the 429 or
      503.
    - `once` makes a request that repeats an `Idempotency-Key` get the first one's response. It is
      True or a `Once`, and needs a lock that has a `database`.
    - `guest_cookie` names a cookie under which a request without a user is locked.
    """

    def __init__(
        self,
        app: WSGIApplication,
        locks: UserLock,
        *,
        user: Callable[[WSGIEnvironment], UserLike | None],
        read_only: Callable[[WSGIEnvironment], object] = lambda environ: False,
        on_refusal: Callable[[WSGIEnvironment, Refusal], WSGIApplication | None] | None = None,
        once: Once | bool = False,
        guest_cookie: str | None = None,
    ) -> None:
        check_arguments(locks, user, read_only=read_only, on_refusal=on_refusal)
        self._settings = Settings(locks, once, guest_cookie)
        self._app = app
        self._label: str = getattr(app, "__name__", type(app).__name__)
        self._user = user
        self._read_only = read_only
        self._on_refusal = on_refusal

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        rule = Rule(self._label, self._app, read_only=bool(self._read_only(environ)))
        exchange = _Exchange(self, environ, start_response)
        with exchange.turn as turn:
            exchange.route(self._settings, rule)
            response = exchange.run(exchange.lock_and_start)
            try:
                if exchange.runs:
                    response.keep(exchange)
                body = response.send()
            except BaseException:
                response.close()
                raise
            # An application that is a generator goes on with its work while its body is read.
            needs_turn = response.has_run and (turn.leases or response.is_generator)
            return turn.cover(body) if needs_turn else body


class _Exchange(Exchange["_Response"]):
    def __init__(
        self, middleware: UserLockMiddleware, environ: WSGIEnvironment, start: StartResponse
    ) -> None:
        super().__init__(environ)
        self.args = (environ,)
        self._middleware = middleware
        self._start = partial(_Response, environ=environ, start_response=start)

    def lock_and_start(self) -> "_Response":
        self.lock()
        return self._start(self._middleware._app)

    def user(self) -> UserLike | None:
        return self._middleware._user(self.environ)

    def follow_body(self) -> None:
        self.environ["wsgi.input"] = self._body = Body(self.environ["wsgi.input"], self.environ)
        self.environ.pop("webob.is_body_seekable", None)  # which told of the stream before this one

    def digest(self) -> bytes:
        return self._body.digest()

    def respond(self, answer: Answer) -> "_Response":
        def app(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
            start_response(answer.status, answer.headers)
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [answer.body]

        return self._start(app, has_run=False)

    def on_refusal(self, refusal: Refusal) -> "_Response | None":
        on_refusal = self._middleware._on_refusal
        app = on_refusal(self.environ, refusal) if on_refusal else None
        return None if app is None else self._start(app, has_run=False)

    def discard(self, result: "_Response") -> None:
        result.close()

    def recover(self, recover: Callable[..., Any]) -> "_Response":
        return self._start(recover)


class _Response:
    """Calls an application, but holds its status and headers back until `send`.

    Until then `lock_request` can stop the application, and the client gets another response.
    """

    def __init__(
        self,
        app: WSGIApplication,
        environ: WSGIEnvironment,
        start_response: StartResponse,
        has_run: bool = True,
    ) -> None:
        self.has_run = has_run  # it is the view's, and not a refusal or a replay
        self._start_response = start_response
        self._head: tuple[str, list[tuple[str, str]]] | None = None
        self._write: Callable[[bytes], object] | None = None  # the server's, once it has the head
        self._is_passed_on = False
        self._chunks: list[bytes] = []
        self._rest: Iterator[bytes] | None = None  # None until something is taken from the body
        body = app(environ, self._note_head)
        self._body = [] if body is None else body
        self.is_generator = isinstance(body, Generator)
        if self._head is None and not isinstance(self._body, list | tuple):
            # It starts its response with its first item, and may authenticate before that.
            try:
                self._rest = iter(self._body)
                self._chunks += islice(self._rest, 1)
            except BaseException:
                self.close()
                raise

    def keep(self, exchange: _Exchange) -> None:
        """Keep the whole response before any of it is sent, as the client may have gone.

        A body that is no list and has no Content-Length is a stream, and is passed on as it comes.
        """
        has_length = "content-length" in [name.lower() for name, _ in (self._head or ((), ()))[1]]
        if is_whole := has_length or isinstance(self._body, list | tuple):
            rest = self._rest = iter(self._body) if self._rest is None else self._rest
            size = sum(map(len, self._chunks))
            while size <= MAX_BODY and (chunk := next(rest, None)) is not None:
                self._chunks.append(chunk)
                size += len(chunk)
        status, headers = self._head or ("200 OK", [])
        answer = Answer(status, headers, b"".join(self._chunks))
        is_whole &= self._head is not None and self._write is None  # write() has sent a part
        exchange.keep(answer.code, answer if is_whole else None, exchange.asks_for_retry(answer))

    def send(self) -> Iterable[bytes]:
        self._pass_on()
        if self._rest is None:
            return self._body
        return _Closing(chain(self._chunks, self._rest), self.close)

    def close(self) -> None:
        getattr(self._body, "close", bool)()

    def _note_head(self, status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
        self._head = (status, [*headers])
        if self._is_passed_on:
            return self._start_response(status, headers, *[exc_info] if exc_info else [])
        return self._write_now

    def _write_now(self, data: bytes) -> None:
        self._pass_on()
        if self._write is not None:
            self._write(data)

    def _pass_on(self) -> None:
        was_passed_on, self._is_passed_on = self._is_passed_on, True
        if self._head is not None and not was_passed_on:
            self._write = self._start_response(*self._head)


class _Closing:
    def __init__(self, chunks: Iterator[bytes], close: Callable[[], object]) -> None:
        self._chunks = chunks
        self.close = close

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks
