"""`USERLOCK["DATABASE"]`: which alias has a user's data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import connections

from userlock import Lease, LockUsageError, User
from userlock.adapter import BaseDatabase, Transaction

from ._hooks import transaction_on

TABLES = "userlock.integrations.django.tables"


class Database(BaseDatabase):
    set_up = "run `manage.py migrate`, with --database for each alias that DATABASE gives"

    def __init__(self, alias: str | Callable[[User], str]) -> None:
        # That app also installs the hooks, and without them nothing would be checked.
        if not apps.is_installed(TABLES):
            raise LockUsageError(f"DATABASE needs {TABLES!r} in INSTALLED_APPS")
        self._alias = alias if callable(alias) else _known(alias)
        self.only_alias = None if callable(alias) else alias

    def locate(self, user: User) -> str:
        return _known(self._alias(user)) if callable(self._alias) else self._alias

    @contextmanager
    def borrow(self, alias: str) -> Iterator[tuple[Transaction, Any]]:
        connection = connections[alias]
        connection.validate_no_broken_transaction()
        # By way of a cursor, which also reconnects if Django's health check finds that needed.
        with connection.cursor(), connection.wrap_database_errors:
            yield transaction_on(connection), connection.connection

    @contextmanager
    def borrow_for_answer(
        self, alias: str, *, has_committed: bool
    ) -> Iterator[tuple[Transaction, Any, bool]]:
        with self.borrow(alias) as (transaction, raw):
            yield transaction, raw, not connections[alias].autocommit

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
