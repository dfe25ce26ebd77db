"""What the lock means for the database: fresh reads after it, and no commit once it is lost."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.db import connections
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import empty

from userlock import LockLost
from userlock.adapter import Turn


def reload_user_and_session(request: HttpRequest) -> None:
    """Both were read to find the user, and the lock's last holder may have written since."""
    session = getattr(request, "session", None)
    if session is not None and not getattr(session, "modified", True):
        vars(session).pop("_session_cache", None)  # read again only if the view asks
    user = getattr(request, "user", None)
    is_loaded = getattr(user, "_wrapped", user) is not empty
    if is_loaded and isinstance(user, Model) and not user._state.adding:
        try:
            user.refresh_from_db()
        except ObjectDoesNotExist:
            raise PermissionDenied("This user no longer exists.") from None


@contextmanager
def no_commit_once_lost(turn: Turn) -> Iterator[None]:
    """Django has no hook between a view's return and its ATOMIC_REQUESTS commit."""
    with ExitStack() as stack:
        for connection in connections.all():
            if "commit" in vars(connection):
                stack.callback(setattr, connection, "commit", connection.commit)
            else:
                stack.callback(vars(connection).pop, "commit", None)
            commit = partial(_commit_unless_lost, turn, connection.commit, connection.rollback)
            vars(connection)["commit"] = commit
        yield


def _commit_unless_lost(
    turn: Turn, commit: Callable[[], None], rollback: Callable[[], None]
) -> None:
    try:
        for lease in turn.leases:
            lease.check()
    except LockLost:
        rollback()  # atomic() would do so for a DatabaseError only
        raise
    commit()
