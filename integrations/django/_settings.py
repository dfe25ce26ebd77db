"""The `USERLOCK` setting."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponseBase
from django.utils.module_loading import import_string

from userlock import LockUsageError, UserLike, UserLock
from userlock.adapter import Rules

from .._checks import check_arguments
from .._http import Refusal, Settings
from ._database import Database

_OF_THE_LOCK = [name.upper() for name in inspect.signature(UserLock).parameters if name != "redis"]
_KEYS = ["URL", "USER", "GUEST_COOKIE", "RULES", "ONCE", "ON_LOCKED", "ON_REFUSAL", *_OF_THE_LOCK]
_IMPORTABLE = (
    "USER",
    "MODE",
    "RULES",
    "ONCE",
    "ON_LOCKED",
    "ON_REFUSAL",
    "IDENTIFY",
    "ON_UNAVAILABLE",
    "RETRY_WAIT",
    "ON_EVENT",
)


class Configuration(NamedTuple):
    settings: Settings
    user: Callable[[Any], UserLike | None]
    on_refusal: Callable[[HttpRequest, Refusal], HttpResponseBase | None] | None
    on_locked: Callable[[HttpRequest], object] | None
    database: Database | None
    rules: Rules


_built: dict[str, Configuration] = {}


def get_locks() -> UserLock:
    """Return the `UserLock` that `settings.USERLOCK` describes, for views and commands.

    It is the one that the middleware uses. A missing or wrong setting raises
    `ImproperlyConfigured`.
    """
    return configuration().settings.locks


def configuration() -> Configuration:
    if "USERLOCK" not in _built:
        try:
            _built.setdefault("USERLOCK", _build(getattr(settings, "USERLOCK", None)))
        except (LockUsageError, ImportError) as error:
            raise ImproperlyConfigured(f"settings.USERLOCK: {error}") from error
    return _built["USERLOCK"]


def default_user(request: Any) -> UserLike | None:
    user = getattr(request, "user", None)
    if user is None or not user.is_authenticated:
        return None
    if user.pk is None:
        raise LockUsageError("request.user is logged in but has no pk; set USERLOCK['USER']")
    pk: UserLike = user.pk
    return pk


def _build(given: object) -> Configuration:
    if not isinstance(given, Mapping):
        raise LockUsageError("it must be a dict such as {'URL': 'redis://…', 'REGION': 'KR'}")
    if unknown := [key for key in given if key not in _KEYS]:
        raise LockUsageError(f"{unknown[0]!r} is not a setting; choose from {', '.join(_KEYS)}")
    if given.get("URL") is None:
        raise LockUsageError("URL is required")
    if given.get("USER") is None and given.get("REGION") is None:
        raise LockUsageError("REGION is required, unless USER gives (region, id)")

    values = {k.lower(): _imported(v) if k in _IMPORTABLE else v for k, v in given.items()}
    user, on_refusal = values.pop("user", None), values.pop("on_refusal", None)
    user = default_user if user is None else user
    on_locked, alias = values.pop("on_locked", None), values.pop("database", None)
    if not (isinstance(alias, str) and alias in settings.DATABASES):
        alias = _imported(alias)
    database = None if alias is None else Database(alias)
    once = values.pop("once", False)
    guest_cookie, rules = values.pop("guest_cookie", None), Rules(values.pop("rules", None))
    locks = UserLock(values.pop("url"), database=database, **values)
    check_arguments(locks, user, on_refusal=on_refusal, on_locked=on_locked)
    return Configuration(
        Settings(locks, once, guest_cookie), user, on_refusal, on_locked, database, rules
    )


def _imported(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_imported(each) for each in value]
    return import_string(value) if isinstance(value, str) and "." in value else value


@receiver(setting_changed)
def _forget(setting: str, **_: object) -> None:
    if (old := _built.pop(setting, None)) is not None:
        old.settings.locks.close()
