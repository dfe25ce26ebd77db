"""django-ninja: one view serves all the operations of a path, whose authenticators run once."""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth import get_user_model
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest

from ._authentication import Outcome, exchange_of

_AHEAD = "_userlock_ninja"  # on the request: the authenticators that have run, and the outcome


def operations_of(view: Callable[..., Any]) -> dict[str, Any]:
    """By HTTP method. It is empty unless the view is ninja's."""
    if (module := sys.modules.get("ninja.operation")) is None:
        return {}
    view = inspect.unwrap(view)
    owner = getattr(view, "__self__", None)
    if inspect.isfunction(view) and view.__qualname__.startswith("PathView."):
        owner = inspect.getclosurevars(view).nonlocals.get("self")
    operations = owner.operations if isinstance(owner, module.PathView) else []
    return {method: each for each in reversed(operations) for method in each.methods}


def authenticates_later(operation: Any) -> bool:
    """Whether `decorate_view` has put code before its authenticators, which they may need."""
    return bool(operation.auth_callbacks) and "run" in vars(operation)


def authenticate(operation: Any, request: HttpRequest) -> bool:
    """Run the operation's authenticators ahead of it. False if they reject the request."""
    if not operation.auth_callbacks:
        return True
    if getattr(operation, "csrf_exempt", False):
        vars(request)["_ninja_csrf_exempt"] = True
    run = operation._run_authentication
    outcome = Outcome(partial(async_to_sync(run) if operation.is_async else run, request))
    vars(request)[_AHEAD] = (operation.auth_callbacks, outcome)
    return outcome.error is None and outcome.value is None


def user_in(request: HttpRequest) -> Any:
    """`request.auth` or `request.auth.user`, if that is an instance of the user model."""
    try:
        model = get_user_model()
    except ImproperlyConfigured:  # the project has none
        return None
    auth = getattr(request, "auth", None)
    user = auth if isinstance(auth, model) else getattr(auth, "user", None)
    return user if isinstance(user, model) else None


def arguments_of(operation: Any, request: HttpRequest, path_arguments: Any) -> dict[str, Any]:
    """As the operation's function gets them. A wrong request raises ninja's own error."""
    response = operation.api.create_temporal_response(request)
    values: dict[str, Any] = operation._get_values(request, path_arguments, response)
    return values


def call_as_view(operation: Any, handler: Any, request: HttpRequest, **kwargs: Any) -> Any:
    """The request is authenticated, but ninja must still parse it, and render the result."""
    stand_in = copy.copy(operation)
    stand_in.view_func, stand_in.auth_callbacks = handler, []
    if operation.is_async:
        stand_in.view_func = sync_to_async(handler)
        return async_to_sync(type(operation).run)(stand_in, request, **kwargs)
    return type(operation).run(stand_in, request, **kwargs)


def install_hook() -> None:
    if hasattr(module := sys.modules.get("ninja.operation"), "PathView"):
        _hook(module)


@cache
def _hook(module: Any) -> None:
    real, real_async = [
        inspect.unwrap(each._run_authentication, stop=lambda found: not hasattr(found, _AHEAD))
        for each in (module.Operation, module.AsyncOperation)
    ]

    @wraps(real)
    def run(operation: Any, request: HttpRequest) -> Any:
        if (outcome := _outcome_for(operation, request)) is not None:
            return outcome.result()
        if (rejection := real(operation, request)) is None:
            _lock(request)
        return rejection

    @wraps(real_async)
    async def run_async(operation: Any, request: HttpRequest) -> Any:
        if (outcome := _outcome_for(operation, request)) is not None:
            return outcome.result()
        if (rejection := await real_async(operation, request)) is None and exchange_of(request):
            await sync_to_async(_lock)(request)  # on the request's own thread
        return rejection

    vars(run)[_AHEAD] = vars(run_async)[_AHEAD] = True  # two threads must not stack their hooks
    module.Operation._run_authentication, module.AsyncOperation._run_authentication = run, run_async


def _outcome_for(operation: Any, request: HttpRequest) -> Outcome | None:
    callbacks, _ = vars(request).get(_AHEAD, (None, None))
    outcome: Outcome | None = (
        vars(request).pop(_AHEAD)[1] if callbacks is operation.auth_callbacks else None
    )
    return outcome


def _lock(request: HttpRequest) -> None:
    if (exchange := exchange_of(request)) is not None:
        exchange.lock_as(request)
