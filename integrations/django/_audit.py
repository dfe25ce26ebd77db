"""The list of views, and how each is locked."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.urls import URLPattern, URLResolver, get_resolver

from .._http import METHODS
from ._settings import configuration
from ._system_checks import is_installed
from ._views import View, class_of, handler_of, rule_for

_IMPLIED = ("HEAD", "OPTIONS")


def audit(urlconf: str | None = None) -> list[tuple[str, str]]:
    """Each "METHOD /route", and "locked", "scoped", "read-only" or "unlocked".

    A function view serves every method, which is written "*", and has a further line for each
    method that `RULES` locks differently. At the end comes each rule that matches no view, as an
    "unmatched rule".
    """
    views = list(_routes(get_resolver(urlconf), "/"))
    if not is_installed():
        return sorted((f"{m} {route}", "unlocked") for route, view in views for m in _methods(view))
    rules, found, names = configuration().rules, [], []
    for route, view in views:
        kinds = {method: rule_for(view, method, route, rules).kind for method in _methods(view)}
        served = METHODS if "*" in kinds else [*kinds, *_IMPLIED]
        for method in [each for each in METHODS if "*" in kinds and each != "HEAD"]:
            if (kind := rule_for(view, method, route, rules).kind) != kinds["*"]:
                kinds[method] = kind
        found += [(f"{method} {route}", kind) for method, kind in kinds.items()]
        names += [f"{method} {route}" for method in served]
    return sorted(found) + rules.unmatched(names)


@checks.register("userlock", checks.Tags.urls)
def check_rules(**_: object) -> list[checks.CheckMessage]:
    given = getattr(settings, "USERLOCK", None)
    if not (isinstance(given, Mapping) and given.get("RULES")):
        return []
    with suppress(ImproperlyConfigured):  # which the other check reports
        hint = "`manage.py userlock_audit` lists the names."
        return [
            checks.Warning(f"The rule {glob!r} matches no view.", hint=hint, id="userlock.W003")
            for glob, kind in audit()
            if kind == "unmatched rule"
        ]
    return []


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
