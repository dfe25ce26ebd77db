"""A request whose user was deleted during its wait."""

from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import empty

from .._hooks.django_models import was_deleted


def refuse_deleted_user(request: HttpRequest) -> None:
    """Saving that user would bring its row back."""
    user = getattr(request, "user", None)
    is_loaded = getattr(user, "_wrapped", user) is not empty
    if is_loaded and isinstance(user, Model) and was_deleted(user):
        raise PermissionDenied("This user no longer exists.")
