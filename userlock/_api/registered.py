"""Refuses a guard that would lock nothing, as its handler is registered without it already."""

import inspect
import sys

from .._errors import LockUsageError

# Their workers call the function inside the task, and never what is wrapped around the task.
_JOB_QUEUES = ("celery.", "django.tasks.", "django_tasks.", "dramatiq.", "huey.", "procrastinate.")


def refuse_if_registered(handler: object) -> None:
    if _is_task(inspect.unwrap(handler, stop=_is_task)):  # type: ignore[arg-type]
        raise LockUsageError(
            "@guard stands above a job queue's decorator, where the queue's workers would skip "
            "it; put @guard below that decorator, next to the function"
        )
    if "fastapi" in sys.modules and _is_fastapi_route(handler):
        raise LockUsageError(
            "@guard stands above FastAPI's route decorator, where requests would skip it; "
            "put @guard below that decorator, next to the function"
        )


def _is_task(handler: object) -> bool:
    return _comes_from(handler, _JOB_QUEUES)


def _is_fastapi_route(handler: object) -> bool:
    """FastAPI leaves no mark on the function, but its app or router is in the function's module."""
    names = [*getattr(handler, "__globals__", {}).values()]
    routers = [each for each in names if _comes_from(each, ("fastapi.",))]
    routes = [route for each in routers for route in getattr(each, "routes", ())]
    return True in [getattr(route, "endpoint", None) is handler for route in routes]


def _comes_from(value: object, packages: tuple[str, ...]) -> bool:
    return any(str(kind.__module__).startswith(packages) for kind in type(value).__mro__)
