"""`USERLOCK["DATABASE"]`: which alias has a user's data."""

from collections.abc import Callable, Iterable

from django.apps import apps
from django.conf import settings

from userlock import Lease, LockUsageError, User
from userlock.adapter import BaseDatabase

TABLES = "userlock.integrations.django.tables"


class Database(BaseDatabase):
    set_up = "run `manage.py migrate`, with --database for each alias that DATABASE gives"

    def __init__(self, alias: str | Callable[[User], str]) -> None:
        # That app also installs the hooks, and without them nothing would be checked.
        if not apps.is_installed(TABLES):
            raise LockUsageError(f"DATABASE needs {TABLES!r} in INSTALLED_APPS")
        self._alias = alias if callable(alias) else _known(alias)
        self.only_alias = None if callable(alias) else alias

    def source_of(self, user: User) -> str:
        return _known(self._alias(user)) if callable(self._alias) else self._alias

    def checks(self, alias: str, leases: Iterable[Lease]) -> bool:
        return any(lease.user and self.source_of(lease.user) == alias for lease in leases)


def _known(alias: object) -> str:
    if not isinstance(alias, str) or alias not in settings.DATABASES:
        aliases = ", ".join(map(repr, settings.DATABASES))
        raise LockUsageError(
            f"DATABASE gives {alias!r}, and the aliases in DATABASES are {aliases}"
        )
    return alias
