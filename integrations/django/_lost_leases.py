"""A database whose commits are not checked gets none once the request's lease is lost."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from django.db import connections

from userlock import LockLost
from userlock.adapter import Turn

from ._settings import configuration


@contextmanager
def no_commit_once_lost(turn: Turn) -> Iterator[None]:
    """Django has no hook between a view's return and its ATOMIC_REQUESTS commit."""
    with ExitStack() as stack:
        for connection in connections.all():
            if "commit" in vars(connection):
                stack.callback(setattr, connection, "commit", connection.commit)
            else:
                stack.callback(vars(connection).pop, "commit", None)
            commit = partial(_commit_unless_lost, turn, connection, connection.commit)
            vars(connection)["commit"] = commit
        yield


def _commit_unless_lost(turn: Turn, connection: Any, commit: Callable[[], None]) -> None:
    database = configuration().database
    try:
        for lease in turn.leases:
            if lease.lost and not (database and database.checks(connection.alias, turn.leases)):
                lease.check()
    except LockLost:
        connection.rollback()  # atomic() would do so for a DatabaseError only
        raise
    commit()
