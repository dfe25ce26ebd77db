"""Where a caller must not block.

That is in an event loop, and in a finalizer or signal handler that interrupted our own code.
"""

import asyncio
import inspect
import sys
import threading
import traceback

from .._errors import LockUsageError
from . import native


class Reentered(LockUsageError):
    """Going on would mean waiting for the very code that this call interrupted."""


def reentered() -> Reentered:
    return Reentered(
        "this call interrupted another call to userlock; "
        "take the lock outside signal handlers and finalizers"
    )


def unheld(mutex: threading.RLock) -> threading.RLock:
    """`mutex`, for a `with` whose body can't be entered twice."""
    if mutex._is_owned():  # type: ignore[attr-defined]
        raise reentered()
    return mutex


def may_block() -> bool:
    """False where only a finalizer can be calling: in gevent's hub, or on a thread of ours."""
    hub = native.current_hub()
    if hub is not None and hub is native.current_greenlet():
        return False
    return native.thread_id() not in native.own_threads


def refuse_asyncio_task() -> None:
    """To be called only while this thread has a running event loop."""
    # Greenlets share their thread's running loop, and the task may be another greenlet's.
    flags = [frame.f_code.co_flags for frame, _ in traceback.walk_stack(sys._getframe())]
    is_ours = not native.is_patched() or any(each & inspect.CO_COROUTINE for each in flags)
    if is_ours and asyncio.current_task() is not None:
        raise LockUsageError(
            "a hold inside an asyncio task would block the event loop; "
            "run the handler in a thread, for example with asyncio.to_thread()"
        )
