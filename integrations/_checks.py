"""Checks of what an adapter is given, made at start-up and not on the first request."""

import inspect

from userlock import LockUsageError, Once, UserLock


def check_arguments(locks: object, user: object, **optional_hooks: object) -> None:
    if not isinstance(locks, UserLock):
        raise LockUsageError(f"locks must be a UserLock, not {type(locks).__name__}")
    given = {name: hook for name, hook in optional_hooks.items() if hook is not None}
    for name, hook in {"user": user, **given}.items():
        if not callable(hook) or inspect.iscoroutinefunction(hook):
            raise LockUsageError(f"{name} must be a blocking callable, not {hook!r}")


def check_once(locks: UserLock, once: object) -> Once | None:
    if not isinstance(once, bool | Once):
        raise LockUsageError(f"once must be True, False or a Once, not {once!r}")
    if once and locks.database is None:
        raise LockUsageError("once needs a UserLock that has a database, for its receipts")
    return Once() if once is True else once or None
