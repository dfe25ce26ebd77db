"""The lock around any WSGI application."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from userlock import Once, UserLike, UserLock
from userlock.adapter import Rule, Run, Turn

from . import _idempotency
from ._checks import check_arguments, check_once
from ._fingerprint import Fingerprint, content_length
from ._guests import check_cookie_name, user_or_guest
from ._http import Refusal, problem_for
from ._idempotency import MAX_BODY, Answer

__all__ = ["UserLockMiddleware"]


class UserLockMiddleware:
    """Runs `app` under each user's lock from `locks`, until the body is finished or closed.

    Put it inside the middleware that authenticates. A busy user gets a 429, and a 503 means that
    Redis is down. A wrong argument raises `LockUsageError`.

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
        self._once = check_once(locks, once)
        check_cookie_name(guest_cookie)
        self._guest_cookie = guest_cookie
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
                partial(self._user_of, environ),
                partial(self._refuse, environ, start_response),
            )
            answer = turn.take(self._locks, rule, user, (environ,), on_refusal=refuse)
            if turn.refused:
                return answer or []
            run, reply = _idempotency.start(turn, self._once, environ, partial(_add_body, environ))
            if reply is not None:
                start_response(reply.status, reply.headers)
                return [] if environ["REQUEST_METHOD"] == "HEAD" else [reply.body]
            if run is None:
                body = self._app(environ, start_response)
            else:
                body = _record(run, run.recover or self._app, environ, start_response)
            return turn.cover(body) if turn.leases else body

    def _user_of(self, environ: WSGIEnvironment) -> UserLike | None:
        return user_or_guest(self._user(environ), self._locks, self._guest_cookie, environ)

    def _refuse(
        self, environ: WSGIEnvironment, start_response: StartResponse, refusal: Refusal
    ) -> Iterable[bytes]:
        if self._on_refusal and (app := self._on_refusal(environ, refusal)) is not None:
            return app(environ, start_response)
        status, headers, body = problem_for(refusal)
        start_response(f"{status.value} {status.phrase}", list(headers.items()))
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]


def _add_body(environ: WSGIEnvironment, fingerprint: Fingerprint) -> None:
    stream, left = environ["wsgi.input"], content_length(environ)

    def read_up_to_the_length(size: int) -> bytes:
        nonlocal left
        chunk: bytes = stream.read(min(size, left)) if left else b""
        left -= len(chunk)
        return chunk

    has_own_end = environ.get("wsgi.input_terminated")
    environ["wsgi.input"] = fingerprint.add_body(
        stream.read if has_own_end else read_up_to_the_length
    )


def _record(
    run: Run, app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    """Keep the whole response before any of it is sent, as the client may have gone.

    A body that is no list and has no Content-Length is a stream, and is passed on as it comes.
    """
    head: list[Any] = []
    chunks: list[bytes] = []

    def note_head(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
        head[:] = status, [*headers]
        send = start_response(status, headers, *error)

        def write(data: bytes) -> None:
            head.clear()  # a body that is sent through write() can't be kept
            send(data)

        return write

    body = app(environ, note_head)
    close = getattr(body, "close", lambda: None)
    try:
        rest = iter(body)
        if not head:  # a generator starts its response with its first item
            chunks += islice(rest, 1)
        has_length = bool(head) and any(name.lower() == "content-length" for name, _ in head[1])
        size = sum(map(len, chunks))
        if is_whole := has_length or isinstance(body, list | tuple):
            while size <= MAX_BODY and (chunk := next(rest, None)) is not None:
                chunks.append(chunk)
                size += len(chunk)
        _idempotency.keep(
            run, Answer(head[0], head[1], b"".join(chunks)) if is_whole and head else None
        )
    except BaseException:
        close()
        raise
    return _Body(chain(chunks, rest), close)


class _Body:
    def __init__(self, chunks: Iterator[bytes], close: Callable[[], object]) -> None:
        self._chunks = chunks
        self.close = close

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks
