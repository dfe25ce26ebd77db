"""Django REST framework: its authenticators run once, before the lock."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from django.http import HttpRequest, HttpResponseBase, JsonResponse

from ._authentication import Outcome, exchange_of

_AHEAD = "_userlock_rest_framework"  # on the request: the authenticated one, and the outcome


def new_view(view: Callable[..., Any]) -> Any:
    """An instance of its class if it is a REST framework view, or else None."""
    views, view_class = sys.modules.get("rest_framework.views"), getattr(view, "cls", None)
    if not (views and inspect.isclass(view_class) and issubclass(view_class, views.APIView)):
        return None
    instance: Any = view_class(**vars(view).get("initkwargs", {}))
    instance.action_map = getattr(view, "actions", {})
    return instance


def new_request(instance: Any, request: HttpRequest, args: Any, kwargs: Any) -> Any:
    instance.request, instance.args, instance.kwargs = request, args, kwargs
    instance.request = api_request = instance.initialize_request(request, *args, **kwargs)
    _keep_body_for_the_view(api_request, request)
    return api_request


def authenticate(instance: Any) -> bool:
    """Run the view's authenticators ahead of it. False if they reject the request."""
    api_request = instance.request
    request = api_request._request
    Outcome(partial(_negotiate, instance))  # if this fails, so will the view
    before: Any = {name: value for name, value in vars(request).items() if name in ("user", "auth")}
    outcome = Outcome(lambda: api_request.user)
    # Left in place, a token's user would pass for a session's in a view with other authenticators.
    for name in ("user", "auth"):
        vars(request).pop(name, None)
    vars(request).update(before, **{_AHEAD: (api_request, outcome)})
    return outcome.error is None


def call_as_view(instance: Any, handler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """REST framework must still check permissions, and choose a renderer for the response."""
    setattr(instance, request.method.lower(), handler)
    instance.setup(request, *args, **kwargs)
    return instance.dispatch(request, *args, **kwargs)


def answer_to(error: Exception) -> HttpResponseBase | None:
    """REST framework's status for its own error, such as `also=` meeting malformed JSON."""
    views = sys.modules.get("rest_framework.views")
    if views is None or not isinstance(error, views.exceptions.APIException):
        return None
    detail = error.detail if isinstance(error.detail, list | dict) else {"detail": error.detail}
    return JsonResponse(detail, status=error.status_code, safe=False)


def install_hook() -> None:
    if request_class := getattr(sys.modules.get("rest_framework.request"), "Request", None):
        _hook(request_class)


@cache
def _hook(request_class: Any) -> None:
    real = inspect.unwrap(request_class._authenticate, stop=lambda each: not hasattr(each, _AHEAD))

    @wraps(real)
    def _authenticate(api_request: Any) -> None:
        request = api_request._request
        ahead, outcome = vars(request).get(_AHEAD, (None, None))
        if ahead is not None and _kinds(ahead) == _kinds(api_request):
            del vars(request)[_AHEAD]
            _hand_over(ahead, api_request)
            outcome.result()
            return
        real(api_request)
        if (exchange := exchange_of(request)) and "view" in api_request.parser_context:
            exchange.lock_as(api_request)

    vars(_authenticate)[_AHEAD] = True  # two threads may both get here, and must not stack hooks
    request_class._authenticate = _authenticate


def _kinds(api_request: Any) -> list[type]:
    return [type(each) for each in api_request.authenticators]


def _hand_over(ahead: Any, api_request: Any) -> None:
    """An authenticator may also have put something of its own on the request."""
    for name, value in vars(ahead).items():
        if name != "_load_stream":
            vars(api_request).setdefault(name, value)
    if "_user" in vars(ahead):  # these setters also tell Django's own request
        api_request.user, api_request.auth = ahead.user, ahead.auth


def _negotiate(instance: Any) -> None:
    """What the view does before it authenticates, and an authenticator may depend on."""
    request, args, kwargs = instance.request, instance.args, instance.kwargs
    instance.format_kwarg = instance.get_format_suffix(**kwargs)
    accepted = instance.perform_content_negotiation(request)
    request.accepted_renderer, request.accepted_media_type = accepted
    request.version, request.versioning_scheme = instance.determine_version(
        request, *args, **kwargs
    )


def _keep_body_for_the_view(api_request: Any, request: HttpRequest) -> None:
    """A parser would use up the stream. A multipart form is safe: it is passed on as parsed."""
    load = api_request._load_stream

    def load_from_copy() -> None:
        request.body  # noqa: B018
        load()

    if request.content_type != "multipart/form-data":
        api_request._load_stream = load_from_copy
