"""Looking into a view for its markers."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from userlock.adapter import Rule, Rules

from ._ninja import operations_of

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
    if (operation := operations_of(view).get(method)) is not None:
        return Rule(operation.view_func.__name__, *by_rules, operation.view_func)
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
