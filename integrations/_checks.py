"""Checks of what an adapter is given, made at start-up and not on the first request."""

import inspect

from userlock import LockUsageError, UserLock


def check_arguments(locks: object, user: object, **optional_hooks: object) -> None:
    if not isinstance(locks, UserLock):
        raise LockUsageError(f"locks must be a UserLock, not {type(locks).__name__}")
    given = {name: hook for name, hook in optional_hooks.items() if hook is not None}
    for name, hook in {"user": user, **given}.items():
        if not callable(hook) or inspect.iscoroutinefunction(hook):
            raise LockUsageError(f"{name} must be a blocking callable, not {hook!r}")
