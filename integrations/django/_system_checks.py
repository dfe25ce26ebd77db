"""What `manage.py check` reports. The middleware refuses to start on the errors among it."""

from collections.abc import Iterator
from contextlib import suppress

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from ._settings import configuration, default_user

# By name, as importing Django's own would need their apps to be installed.
_OURS = "UserLockMiddleware"
_AUTHENTICATION = "AuthenticationMiddleware"
_COME_FIRST = {
    _AUTHENTICATION,
    "CsrfViewMiddleware",
    "LoginRequiredMiddleware",
    "RemoteUserMiddleware",
    "SessionMiddleware",
}


@checks.register("userlock")
def check_set_up(**_: object) -> list[checks.CheckMessage]:
    # Importing the package registers this check, also in a project that does not use the lock.
    is_listed = any(name.startswith(__package__ or "") for name in settings.INSTALLED_APPS)
    if not (hasattr(settings, "USERLOCK") or is_listed or is_installed()):
        return []
    return [*_check_settings(), *_check_order()]


def is_installed() -> bool:
    return any(_OURS in _names_of(path) for path in settings.MIDDLEWARE)


def _check_settings() -> Iterator[checks.CheckMessage]:
    try:
        user, database = configuration().user, configuration().database
    except ImproperlyConfigured as error:
        yield checks.Error(str(error), id="userlock.E001")
        return
    alias = database and database.only_alias
    if alias and not settings.DATABASES[alias].get("ATOMIC_REQUESTS"):
        yield checks.Warning(
            "If a view's second write is refused, its first one stays committed.",
            hint=f"Set ATOMIC_REQUESTS for the database {alias!r}. If each view that writes uses "
            "transaction.atomic, silence this warning.",
            id="userlock.W004",
        )
    authenticates = any(_AUTHENTICATION in _names_of(path) for path in settings.MIDDLEWARE)
    has_api = apps.is_installed("rest_framework") or apps.is_installed("ninja")
    if user is default_user and not authenticates and not has_api:
        yield checks.Warning(
            "Nothing known sets request.user, so every request may pass without a lock.",
            hint="Add AuthenticationMiddleware, or set USERLOCK['USER'].",
            id="userlock.W002",
        )


def _check_order() -> Iterator[checks.CheckMessage]:
    seen_ours = False
    for path in settings.MIDDLEWARE:
        names = _names_of(path)
        if seen_ours and names & _COME_FIRST:
            yield checks.Error(
                f"{path} comes after UserLockMiddleware, so a request that it rejects could "
                "take the lock.",
                hint="Move UserLockMiddleware to the end of MIDDLEWARE.",
                id="userlock.E002",
            )
        seen_ours = seen_ours or _OURS in names
    if not seen_ours:
        yield checks.Warning(
            "No view is locked.",
            hint="Add 'userlock.integrations.django.UserLockMiddleware' to MIDDLEWARE.",
            id="userlock.W001",
        )


def _names_of(path: str) -> set[str]:
    """Of a middleware class and its bases."""
    with suppress(ImportError):  # Django reports that itself
        return {base.__name__ for base in getattr(import_string(path), "__mro__", ())}
    return set()
