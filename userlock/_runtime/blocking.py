"""Where a caller must not block.

That is in an event loop, and in a finalizer or signal handler that interrupted our own code.
"""

import asyncio
import inspect
import sys
import traceback

from .._errors import LockUsageError
from . import native


class Reentered(LockUsageError):
    """Going on would mean waiting for the very code that this call interrupted."""

    def __init__(
        self,
        message: str = "this call interrupted another call to userlock; "
        "take the lock outside signal handlers and finalizers",
    ) -> None:
        super().__init__(message)


def may_block() -> bool:
    """False where only a finalizer can be calling: in gevent's hub, or on a thread of ours."""
    if "on_end" in native.this_thread.__dict__:
        return False
    greenlet = native.current_greenlet()
    return greenlet is None or greenlet.parent is None or greenlet is not native.current_hub()


def refuse_to_block_others() -> None:
    """Raise if a wait here would stop the process's other requests."""
    if asyncio._get_running_loop() is not None:
        _refuse_asyncio_task()
    # The locks that were imported before eventlet's patch would block all its green threads.
    if native.is_patched_by_eventlet() and not native.IMPORTED_UNDER_EVENTLET:
        raise LockUsageError(
            "userlock was imported before eventlet.monkey_patch(); "
            "patch before that import, or use gevent, for which the order does not matter"
        )


def _refuse_asyncio_task() -> None:
    # Greenlets share their thread's running loop, and the task may be another greenlet's.
    flags = [frame.f_code.co_flags for frame, _ in traceback.walk_stack(sys._getframe())]
    is_ours = not native.is_patched() or any(each & inspect.CO_COROUTINE for each in flags)
    if is_ours and asyncio.current_task() is not None:
        raise LockUsageError(
            "a hold inside an asyncio task would block the event loop; "
            "run the handler in a thread, for example with asyncio.to_thread()"
        )
