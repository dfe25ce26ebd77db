"""One request of a Django project."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from django.core.exceptions import PermissionDenied
from django.core.handlers.base import BaseHandler
from django.db.models import Model
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    HttpResponsePermanentRedirect,
    HttpResponseRedirect,
)
from django.utils.functional import empty

from userlock import UserLike
from userlock.adapter import Rule

from .._hooks.django_models import was_deleted
from .._http import Answer, Body, Exchange, Refusal, digest_of_bytes, digest_of_form
from . import _ninja, _rest_framework
from ._lost_leases import no_commit_once_lost
from ._routes import route_of
from ._settings import configuration
from ._views import View, rule_for

_REDIRECTS: dict[int, Any] = dict.fromkeys((301, 308), HttpResponsePermanentRedirect)
_REDIRECTS |= dict.fromkeys((302, 303, 307), HttpResponseRedirect)


class DjangoExchange(Exchange[HttpResponseBase]):
    _rule: Rule  # once it has a view

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request.META)
        self.request = request
        self.clean_up = ExitStack()  # of what lasts until the view has given its response
        self._configuration = configuration()
        self._view: tuple[View, Any, Any] | None = None  # with its arguments from the URL
        self._operation: Any = None  # if the view is ninja's
        self._seen_as: Any = request  # as the view gets it, or None while that has no user
        self._body: Body | None = None

    def set_view(self, view: View, args: Any, kwargs: Any) -> None:
        request, method, rules = self.request, self.request.method or "", self._configuration.rules
        is_first, self._view = self._view is None, (view, args, kwargs)
        self.args, self.kwargs = (request, *args), kwargs
        if is_first:
            self._operation = _ninja.operations_of(view).get(method)
            self._rule = rule_for(view, method, route_of(request) if rules else "", rules)
            self.route(self._configuration.settings, self._rule)

    def find_route(self) -> None:
        if (match := self.request.resolver_match) is not None:
            self.set_view(match.func, match.args, match.kwargs)

    def authenticate_and_lock(self) -> None:
        _rest_framework.install_hook()
        _ninja.install_hook()
        if self._view is not None and self._rule.kind != "read-only":
            self._authenticate(*self._view)
        self.lock()

    def lock_as(self, seen_as: Any) -> None:
        if self._rule.kind != "read-only":
            self._seen_as = seen_as
            if (user := self.user()) is not None:
                self._configuration.settings.locks.lock_request(user)

    def keep_response(self, response: HttpResponseBase) -> None:
        if self.runs:
            status, answer = f"{response.status_code} {response.reason_phrase}", None
            if isinstance(response, HttpResponse):
                answer = Answer(status, [*response.items()], response.content)
            self.keep(response.status_code, answer, self.asks_for_retry(response))

    def complete(self) -> None:
        """All of the view's code has run, so a repeat must not, even if no answer was kept."""
        for run in self.runs:
            run.complete()

    def user(self) -> UserLike | None:
        if self._seen_as is None:
            return None
        is_ninja = self._seen_as is self.request and "auth" in vars(self.request)
        if not is_ninja or (user := _ninja.user_in(self.request)) is None:
            return self._configuration.user(self._seen_as)
        # USER may name users in its own way, and one user must have one lock in every view.
        with _logged_in(self.request, user):
            named = self._configuration.user(self.request)
        return user.pk if named is None else named

    def arguments(self) -> tuple[Any, Any]:
        if self._operation is None or not self._rule.reads_arguments:
            return super().arguments()
        return self.args, _ninja.arguments_of(self._operation, self.request, self.kwargs)

    def has_credentials(self) -> bool:
        """ninja also accepts a key in a header of any name, in the query or in a cookie."""
        return super().has_credentials() or "auth" in vars(self.request)

    def changed_session(self) -> dict[str, Any] | None:
        session: Any = getattr(self.request, "session", None)
        return dict(session.items()) if getattr(session, "modified", False) else None

    def on_locked(self) -> None:
        self.clean_up.enter_context(no_commit_once_lost(self.turn))
        seen_as = vars(self._seen_as or self.request)
        by_ninja = _ninja.user_in(self.request) if "auth" in seen_as else None
        for user in (seen_as.get("user"), seen_as.get("_user"), by_ninja):
            is_loaded = getattr(user, "_wrapped", user) is not empty
            if is_loaded and isinstance(user, Model) and was_deleted(user):
                raise PermissionDenied("This user no longer exists.")  # a save would revive it
        if self._configuration.on_locked is not None:
            self._configuration.on_locked(self.request)

    def follow_body(self) -> None:
        request = vars(self.request)
        if "_stream" in request and not request.get("_read_started"):
            self._body = Body(request["_stream"], self.environ, has_own_end=True)
            request["_stream"] = self._body

    def digest(self) -> bytes:
        request: Any = self.request
        if hasattr(request, "_body"):
            return digest_of_bytes(self.environ, request.body)
        is_parsed = vars(request).get("_post") or vars(request).get("_files")
        if self._body is not None and not is_parsed:
            return self._body.digest()
        files = [(name, each.name, each) for name, some in request.FILES.lists() for each in some]
        return digest_of_form(self.environ, request.POST.lists(), files)

    def respond(self, answer: Answer) -> HttpResponseBase:
        is_redirect = "location" in [name.lower() for name, _ in answer.headers]
        kind = _REDIRECTS.get(answer.code) if is_redirect else None
        response: HttpResponse = HttpResponse() if kind is None else kind("")
        response.status_code, response.reason_phrase = answer.code, answer.status[4:]
        response.content = answer.body
        del response["Content-Type"]
        for name, value in answer.headers:
            response[name] = value
        if answer.is_replay:  # middleware further out may set a cookie on every response
            vars(response)["set_cookie"] = lambda *_, **__: None
        return response

    def on_refusal(self, refusal: Refusal) -> HttpResponseBase | None:
        on_refusal = self._configuration.on_refusal
        return on_refusal(self.request, refusal) if on_refusal else None

    def on_error(self, error: Exception) -> HttpResponseBase:
        """As from an `also=` or a `once=` that meets malformed JSON."""
        if self._operation is not None and not isinstance(error, PermissionDenied):
            response: HttpResponseBase = self._operation.api.on_exception(self.request, error)
            return response
        return _rest_framework.answer_to(error) or super().on_error(error)

    def recover(self, recover: Callable[..., Any]) -> HttpResponseBase:
        assert self._view is not None
        view, args, kwargs = self._view
        if self._operation is not None:
            stand_in = partial(_ninja.call_as_view, self._operation, recover)
        elif (instance := _rest_framework.new_view(view)) is not None:
            stand_in = partial(_rest_framework.call_as_view, instance, recover)
        else:
            stand_in = partial(recover)
        vars(stand_in)["_non_atomic_requests"] = getattr(view, "_non_atomic_requests", set())
        atomic: Callable[..., HttpResponseBase] = BaseHandler().make_view_atomic(stand_in)
        return atomic(self.request, *args, **kwargs)

    def _authenticate(self, view: View, args: Any, kwargs: Any) -> None:
        is_accepted = True
        if (instance := _rest_framework.new_view(view)) is not None:
            self._seen_as = _rest_framework.new_request(instance, self.request, args, kwargs)
            self.args = (self._seen_as, *args)
            is_accepted = _rest_framework.authenticate(instance)
        elif (operation := self._operation) is not None:
            is_later = _ninja.authenticates_later(operation)
            is_accepted = not is_later and _ninja.authenticate(operation, self.request)
        if not is_accepted:
            self._seen_as = None

    def may_be_guest(self) -> bool:
        return self._seen_as is not None


@contextmanager
def _logged_in(request: HttpRequest, user: Any) -> Iterator[None]:
    before: Any = {name: value for name, value in vars(request).items() if name == "user"}
    try:
        request.user = user
        yield
    finally:
        vars(request).pop("user", None)
        vars(request).update(before)
