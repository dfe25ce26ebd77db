"""The list of views, and how each is locked."""

from collections.abc import Mapping
from contextlib import suppress

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from .._http import METHODS, audit_lines
from ._ninja import operations_of
from ._routes import all_routes
from ._settings import configuration
from ._system_checks import is_installed
from ._views import View, class_of, handler_of, rule_for

_IMPLIED = ("HEAD", "OPTIONS")
_USELESS_RULES = {
    "unmatched rule": "matches no view",
    "shadowed rule": "matches only views that an earlier rule has matched",
}


def audit(urlconf: str | None = None) -> list[tuple[str, str]]:
    """List how each view of `urlconf` is locked. The default is the project's `ROOT_URLCONF`.

    Each line is a name such as "POST /buy/", and "locked", "scoped", "read-only" or "unlocked". A
    function view serves every method, which is written "*", and has a further line for each method
    that is locked differently. HEAD has a line only if it differs from GET. A route that depends on
    the language is named as in `LANGUAGE_CODE`, and its rule applies in every language.

    At the end comes each of `RULES` that has no effect, as an "unmatched rule" or a "shadowed
    rule". It raises `ImproperlyConfigured` if `settings.USERLOCK` is wrong.
    """
    views = all_routes(urlconf)
    if not is_installed():
        return sorted({(f"{m} {to}", "unlocked") for to, view in views for m in _methods(view)})
    rules, found, names = configuration().rules, [], []
    for route, view in views:
        listed = _methods(view)
        served = [m for m in METHODS if "*" in listed or handler_of(view, m)]
        kinds = {m: rule_for(view, m, route, rules).kind for m in [*listed, *served]}
        names += [f"{method} {route}" for method in kinds if method != "*"]
        if (
            class_of(view) and "*" not in listed
        ):  # every class answers OPTIONS, so those lines would say nothing
            kinds.pop("OPTIONS", None)
        found += audit_lines(route, kinds)
    # ninja lists a path once for each of its operations.
    return sorted({*found}) + rules.unmatched(names)


@checks.register("userlock", checks.Tags.urls)
def check_rules(**_: object) -> list[checks.CheckMessage]:
    given = getattr(settings, "USERLOCK", None)
    if not (isinstance(given, Mapping) and given.get("RULES")):
        return []
    with suppress(ImproperlyConfigured):  # which the other check reports
        hint = "`manage.py userlock_audit` lists the names."
        return [
            checks.Warning(f"The rule {glob!r} {fault}.", hint=hint, id="userlock.W003")
            for glob, kind in audit()
            if (fault := _USELESS_RULES.get(kind))
        ]
    return []


def _methods(view: View) -> list[str]:
    if operations := operations_of(view):
        return [*operations]
    names = [name.upper() for name in getattr(class_of(view), "http_method_names", ())]
    served = [name for name in names if name not in _IMPLIED and handler_of(view, name)]
    return served or ["*"]
