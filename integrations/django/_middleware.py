"""The middleware: it locks just before the view, and releases when the response is closed."""

import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.exception import response_for_exception
from django.http import FileResponse, HttpRequest, HttpResponseBase, StreamingHttpResponse

from userlock import LockLost
from userlock.adapter import Turn

from ._authentication import ATTRIBUTE
from ._exchange import DjangoExchange
from ._rest_framework import answer_to
from ._system_checks import check_set_up
from ._views import View

_STREAM = "_userlock_stream"  # the request keeps the stream alive, as _outgoing is weak

# The thread owns its turn while the response passes other middleware and is sent. If nobody closes
# the response, the thread's next request calls this.
_outgoing: ContextVar[weakref.WeakMethod[Callable[[], None]] | None] = ContextVar(
    "userlock.outgoing", default=None
)


class UserLockMiddleware:
    """Runs each view under its user's lock. List it last in MIDDLEWARE.

    The lock is taken before `ATOMIC_REQUESTS` opens, and released when the response is closed. A
    busy user gets a 429, and a 503 means that Redis is down. The dictionary `settings.USERLOCK`
    configures it, and a mistake there raises `ImproperlyConfigured` at the start. A function in it
    may be given by its dotted path.

    - `URL` says where Redis is. It is required.
    - `REGION` is the region of a bare id. It is required, unless `USER` gives `(region, id)`.
    - `USER` is a function from a request to its user, or to None if it is anonymous. The default
      gives `request.user.pk`. The authenticators of REST framework and django-ninja have run by
      then. Other code that authenticates inside the view calls `get_locks().lock_request`.
    - `GUEST_COOKIE` names a cookie under which a request without a user is locked.
    - `RULES` maps globs over the names that `manage.py userlock_audit` prints to `read_only` or
      `locking(...)`.
    - `DATABASE` turns on checked commits. It is an alias, or a function from a `User` to one, and
      needs "userlock.integrations.django.tables" in INSTALLED_APPS.
    - `ONCE` makes a request that repeats an `Idempotency-Key` get the first one's response. It is
      True or a `Once`, and needs `DATABASE`.
    - `ON_LOCKED` is called with the request as soon as the lock is taken, to drop what a cache of
      your own has loaded.
    - `ON_REFUSAL` is called with the request and the error, and may give a response in place of the
      429 or 503.
    - `MODE`, `WAIT`, `LEASE`, `MAX_HOLD`, `MAX_WAITERS`, `ON_UNAVAILABLE`, `REDIS_TIMEOUT`,
      `RETRY_WAIT`, `REPLICAS`, `GRACE`, `PREFIX`, `IDENTIFY` and `ON_EVENT` are the settings of
      `UserLock` that have those names in lower case.
    """

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self._get_response = get_response
        # A WSGI server runs no system checks.
        errors = [each for each in check_set_up() if each.is_serious() and not each.is_silenced()]
        if errors:
            raise ImproperlyConfigured("\n".join(map(str, errors)))

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        if (reference := _outgoing.get()) and (end_previous := reference()):
            end_previous()
        _outgoing.set(None)

        exchange = vars(request)[ATTRIBUTE] = DjangoExchange(request)
        try:
            _end_on_close(request, exchange.turn)
            with exchange.clean_up:
                response = self._respond(exchange)
            exchange.keep_response(response)
            _outgoing.set(weakref.WeakMethod(_follow_body(exchange, response)))
        except BaseException:
            exchange.turn.end()
            raise
        return response

    def process_view(
        self, request: HttpRequest, view: View, args: Any, kwargs: Any
    ) -> HttpResponseBase | None:
        """Take the lock. Django calls this just before the view.

        It returns a response if the view must not run, as for a refusal or a repeat.
        """
        exchange: DjangoExchange = vars(request)[ATTRIBUTE]
        exchange.set_view(view, args, kwargs)
        try:
            return exchange.run(exchange.authenticate_and_lock)
        except Exception as error:  # as from a `USER` that reads malformed JSON
            if (answer := answer_to(error)) is None:
                raise
            return answer

    def _respond(self, exchange: DjangoExchange) -> HttpResponseBase:
        """If `lock_request` stops the view, Django has not handled the response in its place."""
        try:
            response = exchange.run(partial(self._get_response, exchange.request))
            if not getattr(response, "is_rendered", True):
                response = response.render()  # type: ignore[attr-defined]
            return response
        except Exception as error:
            return response_for_exception(exchange.request, error)


def _end_on_close(request: HttpRequest, turn: Turn) -> None:
    """Django closes the request last, with whichever response other middleware has left."""
    close = request.close

    def close_and_end() -> None:
        try:
            close()
        finally:
            turn.end()

    vars(request)["close"] = close_and_end


def _follow_body(exchange: DjangoExchange, response: HttpResponseBase) -> Callable[[], None]:
    """Returns what the thread's next request does with this turn, if nobody has closed it."""
    request, turn = exchange.request, exchange.turn
    is_file = isinstance(response, FileResponse) and response.file_to_stream is not None
    if is_file or not isinstance(response, StreamingHttpResponse) or not turn.leases:
        exchange.complete()
        return turn.end
    if response.is_async:
        return turn.suspend
    vars(request)[_STREAM] = stream = _Stream(response.streaming_content, exchange)
    response.streaming_content = stream
    # A test may make another request before it reads a stream, which still needs its lock then.
    is_test = "_dont_enforce_csrf_checks" in vars(request)  # set by the test client
    return turn.suspend if is_test else stream.cut_off


class _Stream:
    """A streamed body that refuses to run on once the thread's next request has ended its lock."""

    def __init__(self, chunks: Any, exchange: DjangoExchange) -> None:
        self._chunks: Iterator[bytes] = iter(chunks)
        self._exchange, self._turn = exchange, exchange.turn
        self._is_cut_off = False

    def cut_off(self) -> None:
        is_running = any(lease.locked or lease.degraded for lease in self._turn.leases)
        self._is_cut_off = is_running and self._turn.is_enforced
        self._turn.end()

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        if self._is_cut_off:
            raise LockLost("this response's lock ended when its thread began another request")
        try:
            return next(self._chunks)
        except StopIteration:
            self._exchange.complete()
            raise
