"""The middleware: it locks just before the view, and releases when the response is closed."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import (
    FileResponse,
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    StreamingHttpResponse,
)

from userlock import LockLost, UserLike
from userlock.adapter import Turn

from .._guests import user_or_guest
from .._http import Refusal, problem_for
from . import _once
from ._freshness import refuse_deleted_user
from ._lost_leases import no_commit_once_lost
from ._routes import route_of
from ._settings import configuration
from ._system_checks import check_set_up
from ._views import View, answer_to, authenticated, rule_for

log = logging.getLogger("userlock")

_TURN = "_userlock_turn"
_CLEAN_UP = "_userlock_clean_up"
_STREAM = "_userlock_stream"  # the request keeps the stream alive, as _outgoing is weak
_UNSEEN = "_userlock_passed_as_anonymous"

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
      gives `request.user.pk`.
    - `GUEST_COOKIE` names a cookie under which a request without a user is locked.
    - `RULES` maps globs over the names that `manage.py userlock_audit` prints to `read_only` or
      `locking(...)`.
    - `DATABASE` turns on checked commits. It is an alias, or a function from a `User` to one, and
      needs "userlock.integrations.django.tables" in INSTALLED_APPS.
    - `ONCE` makes a request that repeats an `Idempotency-Key` get the first one's response. It is
      True or a `Once`, and needs `DATABASE`.
    - `ON_LOCKED` is called with the request between the lock and the view, to refresh rows that
      were loaded earlier.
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

        turn = vars(request)[_TURN] = Turn()
        try:
            _end_on_close(request, turn)
            with ExitStack() as vars(request)[_CLEAN_UP]:
                response = self._get_response(request)
            _once.keep(request, response)
            _outgoing.set(weakref.WeakMethod(_ending_if_unclosed(request, response, turn)))
            _report_if_missed(request)
        except BaseException:
            turn.end()
            raise
        return response

    def process_view(
        self, request: HttpRequest, view: View, args: Any, kwargs: Any
    ) -> HttpResponseBase | None:
        """Take the lock. Django calls this just before the view.

        It returns a response if the view must not run, as for a refusal or a repeat.
        """
        settings = configuration()
        turn: Turn = vars(request)[_TURN]
        route = route_of(request) if settings.rules else ""
        rule = rule_for(view, request.method or "", route, settings.rules)
        is_read_only = rule.kind == "read-only"
        seen_as = request if is_read_only else authenticated(request, view, args, kwargs)

        def user_of_request() -> UserLike | None:
            if seen_as is None:
                return None
            user = settings.user(seen_as)
            vars(request)[_UNSEEN] = user is None and seen_as is request
            return user_or_guest(user, settings.locks, settings.guest_cookie, request.META)

        try:
            refusal = turn.take(
                settings.locks,
                rule,
                user_of_request,
                (seen_as, *args),
                kwargs,
                on_refusal=partial(_refuse, request),
            )
        except Exception as error:
            if turn.refused or (answer := answer_to(error)) is None:
                raise
            return answer
        if refusal is not None:
            return refusal
        if turn.leases:
            vars(request)[_CLEAN_UP].enter_context(no_commit_once_lost(turn))
            refuse_deleted_user(request)
            if settings.on_locked:
                settings.on_locked(request)
        try:
            return _once.start(request, turn, view, args, kwargs)
        except Exception as error:  # as from a `once=` that reads malformed JSON
            if (answer := answer_to(error)) is None:
                raise
            return answer


def _end_on_close(request: HttpRequest, turn: Turn) -> None:
    """Django closes the request last, with whichever response other middleware has left."""
    close = request.close

    def close_and_end() -> None:
        try:
            close()
        finally:
            turn.end()

    vars(request)["close"] = close_and_end


def _ending_if_unclosed(
    request: HttpRequest, response: HttpResponseBase, turn: Turn
) -> Callable[[], None]:
    """What the thread's next request does with this turn, if nobody has closed the response."""
    is_file = isinstance(response, FileResponse) and response.file_to_stream is not None
    if is_file or not isinstance(response, StreamingHttpResponse) or not turn.leases:
        return turn.end
    # A test may make another request before it reads a stream, which still needs its lock then.
    if "_dont_enforce_csrf_checks" in vars(request) or response.is_async:  # set by the test client
        return turn.suspend
    vars(request)[_STREAM] = stream = _Stream(response.streaming_content, turn)
    response.streaming_content = stream
    return stream.cut_off


class _Stream:
    """A streamed body that refuses to run on once the thread's next request has ended its lock."""

    def __init__(self, chunks: Any, turn: Turn) -> None:
        self._chunks: Iterator[bytes] = iter(chunks)
        self._turn = turn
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
        return next(self._chunks)


def _report_if_missed(request: HttpRequest) -> None:
    """REST framework leaves `auth` on a request that it has authenticated."""
    was_hidden = vars(request).get(_UNSEEN) and "auth" in vars(request)
    if was_hidden and getattr(getattr(request, "user", None), "is_authenticated", False):
        log.error(
            "%r ran without its user's lock: a plain function hides a REST framework view. "
            "Route to the view itself, or use functools.wraps",
            request.path,
        )


def _refuse(request: HttpRequest, refusal: Refusal) -> HttpResponseBase:
    on_refusal = configuration().on_refusal
    if on_refusal and (response := on_refusal(request, refusal)) is not None:
        return response
    status, headers, body = problem_for(refusal)
    return HttpResponse(body, status=status.value, headers=headers)
