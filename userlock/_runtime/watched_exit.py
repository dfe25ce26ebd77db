"""Closes the one gap in which an interrupt can skip a `with` block's clean-up."""

import sys
import weakref
from collections.abc import Callable
from dis import opmap
from functools import partial
from typing import Any

# The instruction with which a `with` statement fetches `__exit__`, up to Python 3.13 and since.
_WITH = opmap.get("BEFORE_WITH") or opmap["LOAD_SPECIAL"]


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
        bound, frame = partial(self._method, manager), sys._getframe(1)
        # A debugger also fetches and drops attributes, and that must release nothing.
        if frame.f_code.co_code[frame.f_lasti] == _WITH and not manager._entered:
            manager._exit_watch = weakref.ref(bound, manager._abandon)
        return bound
