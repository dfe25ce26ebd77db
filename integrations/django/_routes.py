"""The name of each route, which the audit prints and `RULES` match.

A route's text can depend on the active language, as under `i18n_patterns`. Its name is always the
text in the site's default language, so that a visitor's language never chooses the rule.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress

from django.conf import settings
from django.http import HttpRequest
from django.urls import URLPattern, URLResolver, get_resolver
from django.utils import translation

from ._views import View


def all_routes(urlconf: str | None) -> list[tuple[str, View]]:
    return [(_name_of(path), view) for path, view in _paths_below(get_resolver(urlconf))]


def route_of(request: HttpRequest) -> str:
    match = request.resolver_match
    # The last of the paths that Django has tried is the one that matched.
    return _name_of(match.tried[-1] if match and match.tried else [])


def _paths_below(resolver: URLResolver) -> Iterator[tuple[list[URLPattern | URLResolver], View]]:
    for entry in resolver.url_patterns:
        if isinstance(entry, URLPattern):
            yield [entry], entry.callback
        else:
            yield from (([entry, *path], view) for path, view in _paths_below(entry))


def _name_of(path: Sequence[URLPattern | URLResolver]) -> str:
    language = settings.LANGUAGE_CODE
    with suppress(LookupError):  # "en-us" is served under /en/ if LANGUAGES has only "en"
        language = translation.get_supported_language_variant(language)
    is_active = translation.get_language() == language
    with nullcontext() if is_active else translation.override(language):
        return "/" + "".join([str(entry.pattern).removeprefix("^") for entry in path])
