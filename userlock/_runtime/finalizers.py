"""What a generator's clean-up must know, as the garbage collector may run it at any point."""

import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar

from .native import caller

T = TypeVar("T")

_finalizing: set[int] = set()  # the ids of the callers that are inside `call_in_finalizer`

# The phase that the collector has reported last comes last. Only Python 3.11 collects during an
# allocation. The callback is written in C, as one in Python would swallow a KeyboardInterrupt.
_phases: Any = OrderedDict(start=None, stop=None)
if sys.version_info < (3, 12):
    gc.callbacks.append(_phases.move_to_end)


def watch_for_drop(generator: object) -> Callable[[], bool]:
    """Gives a function that tells the generator's clean-up whether it was dropped, not closed.

    The garbage collector may run that clean-up in the middle of another request, whose database
    sessions it must then leave alone.
    """
    # Python clears a weak reference that has a callback before it finalizes the object.
    reference = weakref.ref(generator, bool)
    return lambda: reference() is None


def call_in_finalizer(function: Callable[..., T], *arguments: object) -> T:
    """Call a function that may set context variables.

    A collection can start inside `ContextVar.set`, and another `set` in that context then crashes
    Python. A copy is used only then, since a variable can't be reset in a copy of its context.
    """
    finalizing = id(caller())
    was_inside = finalizing in _finalizing
    try:
        _finalizing.add(finalizing)
        if next(reversed(_phases)) == "start":
            return copy_context().run(function, *arguments)
        return function(*arguments)
    finally:
        if not was_inside:
            _finalizing.discard(finalizing)


def is_in_finalizer() -> bool:
    """Whether the caller is inside `call_in_finalizer`, and so perhaps amid another request."""
    return id(caller()) in _finalizing
