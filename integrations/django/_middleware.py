"""The middleware: it locks just before the view, and releases when the response is closed."""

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
from ._views import View, authenticated, rule_for

_TURN = "_userlock_turn"

# This thread's last turn, which it owns on its way out through other middleware and the body.
_outgoing: ContextVar[weakref.ref[Turn] | None] = ContextVar("userlock.outgoing", default=None)


class UserLockMiddleware:
    """List it last in MIDDLEWARE. `settings.USERLOCK` configures it."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self._get_response = get_response
        # A WSGI server runs no system checks.
        errors = [each for each in check_set_up() if each.is_serious() and not each.is_silenced()]
        if errors:
            raise ImproperlyConfigured("\n".join(map(str, errors)))

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        if (reference := _outgoing.get()) and (unclosed := reference()):
            unclosed.suspend()
        _outgoing.set(None)

        turn = vars(request)[_TURN] = Turn()
        outer = _database.watched.get()
        try:
            _end_on_close(request, turn)
            response = self._get_response(request)
            _outgoing.set(weakref.ref(turn))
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


def _refuse(request: HttpRequest, refusal: Refusal) -> HttpResponseBase:
    on_refusal = configuration().on_refusal
    if on_refusal and (response := on_refusal(request, refusal)) is not None:
        return response
    status, headers, body = problem_for(refusal)
    return HttpResponse(body, status=status.value, headers=headers)
