"""The list of views, and how each is locked."""

from collections.abc import Iterator

from django.urls import URLPattern, URLResolver, get_resolver

from ._system_checks import is_installed
from ._views import View, class_of, handler_of, rule_for

_IMPLIED = ("HEAD", "OPTIONS")


def audit(urlconf: str | None = None) -> list[tuple[str, str]]:
    """Each "METHOD /route", and "locked", "scoped", "read-only" or "unlocked".

    A function view serves every method, which is written "*".
    """
    is_covered = is_installed()
    return sorted(
        (f"{method} {route}", rule_for(view, method).kind if is_covered else "unlocked")
        for route, view in _routes(get_resolver(urlconf), "/")
        for method in _methods(view)
    )


def _routes(resolver: URLResolver, prefix: str) -> Iterator[tuple[str, View]]:
    for entry in resolver.url_patterns:
        route = prefix + str(entry.pattern).removeprefix("^")
        if isinstance(entry, URLPattern):
            yield route, entry.callback
        else:
            yield from _routes(entry, route)


def _methods(view: View) -> list[str]:
    names = [name.upper() for name in getattr(class_of(view), "http_method_names", ())]
    served = [name for name in names if name not in _IMPLIED and handler_of(view, name)]
    return served or ["*"]
