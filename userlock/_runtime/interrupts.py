"""Two corners of the interpreter where a `with` block's exit goes wrong."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

# Code in these may hold a mutex or be halfway through a round trip.
_NOT_REENTRANT = ("userlock._stores.", "userlock._local", "userlock._runtime.worker")


class WatchedExit:
    """An `__exit__` that calls the manager's `_abandon` if it never gets to run.

    A KeyboardInterrupt can land on the first instruction of `__exit__`, before any `try`. But a
    `with` statement fetches `__exit__` before it calls `__enter__`, and drops it on every way
    out. So we hand it an object of its own, and a weak reference tells us when that is dropped.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, manager: Any, owner: object = None) -> Callable[..., None]:
        if manager is None:
            return self._method
        bound = partial(self._method, manager)
        if not manager._entered:
            manager._exit_watch = weakref.ref(bound, manager._abandon)
        return bound


def is_inside_userlock() -> bool:
    """Whether this is a finalizer that the garbage collector ran in the middle of our own work."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_NOT_REENTRANT):
            return True
        frame = frame.f_back
    return False
