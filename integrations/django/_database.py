"""`USERLOCK["DATABASE"]`: which alias has a user's data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import connections

from userlock import Lease, LockUsageError, User
from userlock.adapter import BaseDatabase, Transaction

from .._hooks.django_connections import follow

TABLES = "userlock.integrations.django.tables"


class Database(BaseDatabase):
    set_up = "run `manage.py migrate`, with --database for each alias that DATABASE gives"

    def __init__(self, alias: str | Callable[[User], str]) -> None:
        if not apps.is_installed(TABLES):
            raise LockUsageError(f"DATABASE needs {TABLES!r} in INSTALLED_APPS")
        self._alias = alias if callable(alias) else _known(alias)
        self.only_alias = None if callable(alias) else alias

    def locate(self, user: User) -> str:
        return _known(self._alias(user)) if callable(self._alias) else self._alias

    def borrow(self, alias: str) -> AbstractContextManager[tuple[Transaction, Any]]:
        return follow(connections[alias]).lend()

    @contextmanager
    def borrow_spare(self, alias: str) -> Iterator[tuple[Transaction, Any]]:
        with closing(connections.create_connection(alias)) as spare, follow(spare).lend() as lent:
            yield lent

    def checks(self, alias: str, leases: Iterable[Lease]) -> bool:
        """Whether commits to `alias` are checked for any of these leases."""
        return any(lease.user and self.locate(lease.user) == alias for lease in leases)


def _known(alias: object) -> str:
    if not isinstance(alias, str) or alias not in settings.DATABASES:
        aliases = ", ".join(map(repr, settings.DATABASES))
        raise LockUsageError(
            f"DATABASE gives {alias!r}, and the aliases in DATABASES are {aliases}"
        )
    return alias
