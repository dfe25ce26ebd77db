"""The middleware: it locks just before the view, and releases when the response is closed."""

import logging
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from userlock import LockBusy, LockUnavailable
from userlock.adapter import Turn

from .._http import Refusal, problem_for
from . import _database
from ._settings import configuration
from ._system_checks import check_set_up
from ._views import View, answer_to, authenticated, rule_for

log = logging.getLogger("userlock")

_TURN = "_userlock_turn"
_UNSEEN = "_userlock_passed_as_anonymous"

# This thread's last turn, which it owns on its way out through other middleware and the body.
_outgoing: ContextVar[weakref.WeakMethod[Callable[[], None]] | None] = ContextVar(
    "userlock.outgoing", default=None
)


class UserLockMiddleware:
    """List it last in MIDDLEWARE. `settings.USERLOCK` configures it."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self._get_response = get_response
        # A WSGI server runs no system checks.
        errors = [each for each in check_set_up() if each.is_serious() and not each.is_silenced()]
        if errors:
            raise ImproperlyConfigured("\n".join(map(str, errors)))

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        if (reference := _outgoing.get()) and (let_go := reference()):
            let_go()
        _outgoing.set(None)

        turn = vars(request)[_TURN] = Turn()
        outer = _database.watched.get()
        try:
            _end_on_close(request, turn)
            response = self._get_response(request)
            # A server that fails to send a response may never close it. A stream may still be read.
            _outgoing.set(weakref.WeakMethod(turn.suspend if response.streaming else turn.end))
            _report_if_missed(request)
        except BaseException:
            turn.end()
            raise
        finally:
            _database.watched.set(outer)
        return response

    def process_view(
        self, request: HttpRequest, view: View, args: Any, kwargs: Any
    ) -> HttpResponseBase | None:
        locks, user, _ = configuration()
        turn: Turn = vars(request)[_TURN]
        rule = rule_for(view, request.method or "")
        is_read_only = rule.kind == "read-only"
        seen_as = request if is_read_only else authenticated(request, view, args, kwargs)
        try:
            turn.take(
                locks,
                rule,
                lambda: None if seen_as is None else user(seen_as),
                (seen_as, *args),
                kwargs,
            )
        except (LockBusy, LockUnavailable) as refusal:
            return _refuse(request, refusal)
        except Exception as error:
            if (answer := answer_to(error)) is None:
                raise
            return answer
        vars(request)[_UNSEEN] = not turn.leases and not is_read_only and seen_as is request
        if turn.leases:
            _database.watched.set(_database.watched.get() + turn.leases)
            _database.watch_commits()
            _database.reload_user_and_session(request)
        return None


def _end_on_close(request: HttpRequest, turn: Turn) -> None:
    """Django closes the request last, with whichever response other middleware has left."""
    close = request.close

    def close_and_end() -> None:
        try:
            close()
        finally:
            turn.end()

    vars(request)["close"] = close_and_end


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
