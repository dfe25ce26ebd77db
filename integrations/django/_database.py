"""What the lock means for the database: fresh reads after it, and no commit once it is lost."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.db import connections
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import empty

from userlock import Lease, LockLost

watched: ContextVar[tuple[Lease, ...]] = ContextVar("userlock.watched", default=())
"""The leases without which the caller's transactions must not commit."""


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


def watch_commits() -> None:
    """Django has no hook between a view's return and its ATOMIC_REQUESTS commit."""
    for connection in connections.all():
        if "userlock_watches" not in vars(connection):
            commit = partial(_commit_unless_lost, connection.commit, connection.rollback)
            vars(connection).update(commit=commit, userlock_watches=True)


def _commit_unless_lost(commit: Callable[[], None], rollback: Callable[[], None]) -> None:
    try:
        for lease in watched.get():
            lease.check()
    except LockLost:
        rollback()  # atomic() would do so for a DatabaseError only
        raise
    commit()
