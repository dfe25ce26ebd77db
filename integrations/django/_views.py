"""Looking into a view: its markers, and whom REST framework will take the request for."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponseBase, JsonResponse

from userlock.adapter import Rule, Rules

View: TypeAlias = Callable[..., Any]

# REST framework's generic handlers only call these, which are the ones that people override.
_PASSES_TO = {
    "get": ("list", "retrieve"),
    "post": ("create",),
    "put": ("update",),
    "patch": ("update", "partial_update"),
    "partial_update": ("update",),
    "delete": ("destroy",),
}


def class_of(view: View) -> Any:
    return getattr(view, "view_class", None) or getattr(view, "cls", None)


def handler_of(view: View, method: str) -> View | None:
    """The method of a class-based view that serves an HTTP method, if there is one."""
    view_class, actions = class_of(view), getattr(view, "actions", {})
    allowed = getattr(view_class, "http_method_names", ())
    for name in ("head", "get") if method == "HEAD" else (method.lower(),):
        if name in allowed and (handler := getattr(view_class, actions.get(name, name), None)):
            # @api_view keeps the function in a closure only, and copies none of its attributes.
            if getattr(handler, "__qualname__", "").startswith("api_view."):
                # A schema's decorator may have wrapped that handler in turn.
                nonlocals = inspect.getclosurevars(inspect.unwrap(handler)).nonlocals
                handler = nonlocals.get("func", handler)
            found: View = handler
            return found
    return None


def rule_for(view: View, method: str, route: str, rules: Rules) -> Rule:
    by_rules = rules.marked(f"{method} {route}")
    view_class = class_of(view)
    if not hasattr(view_class, "dispatch"):
        return Rule(getattr(view, "__name__", type(view).__name__), *by_rules, view)
    handler = handler_of(view, method)
    if handler is None:
        return Rule(view_class.__name__, *by_rules, view_class, view)
    name = getattr(handler, "__name__", method.lower())
    label = name if name == view_class.__name__ else f"{view_class.__name__}.{name}"
    marked = [view_class, view, handler]
    # as_view() copies dispatch's marker, also for a subclass that adds a method which writes.
    if "dispatch" not in vars(view_class) and Rule("", view_class.dispatch).kind == "read-only":
        marked.remove(view)
    if getattr(handler, "__module__", "") in ("rest_framework.generics", "rest_framework.mixins"):
        marked += [
            getattr(view_class, n) for n in _PASSES_TO.get(name, ()) if hasattr(view_class, n)
        ]
    return Rule(label, *by_rules, *marked)


def authenticated(request: HttpRequest, view: View, args: Any, kwargs: Any) -> Any:
    """The request as its view will see it, or None if its credentials will be rejected.

    REST framework authenticates inside the view, and so inside the transaction. That is too late
    for the lock, so this asks the view's authenticators ahead of it.
    """
    if (instance := _new_api_view(view)) is None:
        return request
    views = sys.modules["rest_framework.views"]
    instance.request, instance.args, instance.kwargs = request, args, kwargs
    instance.request = api_request = instance.initialize_request(request, *args, **kwargs)
    _keep_body_for_the_view(api_request, request)
    before: Any = {name: value for name, value in vars(request).items() if name in ("user", "auth")}
    try:
        api_request.user  # noqa: B018
    except (views.exceptions.APIException, PermissionDenied, Http404):
        return None
    finally:
        # Left in place, a token's user would pass for a session's and be asked for a CSRF token.
        for name in ("user", "auth"):
            vars(request).pop(name, None)
        vars(request).update(before)
    return api_request


def with_handler(view: View, method: str, handler: View) -> View:
    """A view that calls `handler` in place of its own, with the request as that would get it."""

    def replaced(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if (instance := _new_api_view(view)) is None:
            return handler(request, *args, **kwargs)
        # REST framework must still check permissions, and choose a renderer for the response.
        setattr(instance, method.lower(), handler)
        instance.setup(request, *args, **kwargs)
        return instance.dispatch(request, *args, **kwargs)

    vars(replaced)["_non_atomic_requests"] = getattr(view, "_non_atomic_requests", set())
    return replaced


def answer_to(error: Exception) -> HttpResponseBase | None:
    """REST framework's status for its own error, such as `also=` meeting malformed JSON."""
    views = sys.modules.get("rest_framework.views")
    if views is None or not isinstance(error, views.exceptions.APIException):
        return None
    detail = error.detail if isinstance(error.detail, list | dict) else {"detail": error.detail}
    return JsonResponse(detail, status=error.status_code, safe=False)


def _new_api_view(view: View) -> Any:
    """An instance of its class if it is a REST framework view, or else None."""
    views, view_class = sys.modules.get("rest_framework.views"), getattr(view, "cls", None)
    if not (views and inspect.isclass(view_class) and issubclass(view_class, views.APIView)):
        return None
    instance: Any = view_class(**vars(view).get("initkwargs", {}))
    instance.action_map = getattr(view, "actions", {})
    return instance


def _keep_body_for_the_view(api_request: Any, request: HttpRequest) -> None:
    """A parser would use up the stream. A multipart form is safe: it is passed on as parsed."""
    load = api_request._load_stream

    def load_from_copy() -> None:
        request.body  # noqa: B018
        load()

    if request.content_type != "multipart/form-data":
        api_request._load_stream = load_from_copy
