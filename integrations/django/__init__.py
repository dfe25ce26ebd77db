"""The lock around every view of a Django project, REST framework's included."""

from ._audit import audit
from ._middleware import UserLockMiddleware
from ._settings import get_locks

__all__ = ["UserLockMiddleware", "audit", "get_locks"]
