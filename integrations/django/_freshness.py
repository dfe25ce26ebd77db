"""Drops what a request has read before it got its lock."""

from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import empty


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
