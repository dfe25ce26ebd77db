"""Decorators for methods that run one at a time, under their object's `_mutex`.

They do not use `with`: on Python 3.14, a signal handler that raises can land between a lock's
`__enter__` and the body, and leave it locked for good. A native lock blocks a whole gevent hub, so
these methods must not switch greenlets.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from .blocking import Reentered

F = TypeVar("F", bound=Callable[..., Any])


def synchronized(method: F) -> F:
    """A finalizer or signal handler that interrupts the method may enter it again."""

    @wraps(method)
    def locked(self: Any, *arguments: object) -> object:
        try:
            self._mutex.acquire()
            return method(self, *arguments)
        finally:
            try:  # noqa: SIM105  (an interrupt could land in suppress(), before the release)
                self._mutex.release()
            except RuntimeError:  # the interrupt came while this thread waited for the mutex
                pass

    return cast(F, locked)


def not_reentrant(method: F) -> F:
    """As `synchronized`, but such a second entry raises. The object needs an `_is_in_use`."""

    @wraps(method)
    def locked(self: Any, *arguments: object) -> object:
        was_in_use = None  # unknown until this call has the mutex
        try:
            self._mutex.acquire()
            was_in_use, self._is_in_use = self._is_in_use, True
            if was_in_use:
                raise Reentered
            return method(self, *arguments)
        finally:
            if was_in_use is not None:
                self._is_in_use = was_in_use
            try:  # noqa: SIM105
                self._mutex.release()
            except RuntimeError:
                pass

    return cast(F, locked)


def skipped_if_stuck(method: F) -> F:
    """As `synchronized`, for a caller that has another mutex. After 0.1 s it returns None.

    A signal handler or finalizer may have interrupted this mutex's owner, and wait for that one.
    """

    @wraps(method)
    def locked(self: Any) -> object:
        try:
            return method(self) if self._mutex.acquire(timeout=0.1) else None
        finally:
            try:  # noqa: SIM105
                self._mutex.release()
            except RuntimeError:
                pass

    return cast(F, locked)
