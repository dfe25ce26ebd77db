"""The system's own threads and locks, whether gevent's patch comes before, after or never.

A native lock blocks a whole gevent hub, so nothing that holds one may switch greenlets.

A library that is in `sys.modules` may still lack its functions, as another thread can be halfway
through importing it. Then it counts as absent.
"""

import _thread
import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from operator import call
from types import FrameType, ModuleType
from typing import Any

from .inbox import inbox_of


def unpatched(module: ModuleType, name: str) -> Any:
    get_original = getattr(sys.modules.get("gevent.monkey"), "get_original", None)
    return get_original(module.__name__, name) if get_original else getattr(module, name)


new_lock: Callable[[], _thread.LockType] = unpatched(_thread, "allocate_lock")
new_reentrant_lock: Callable[[], threading.RLock] = unpatched(_thread, "RLock")
new_thread_local: Callable[[], threading.local] = unpatched(_thread, "_local")
thread_id: Callable[[], int] = unpatched(_thread, "get_ident")
_start_new_thread = unpatched(_thread, "start_new_thread")
this_thread = new_thread_local()
"""On a thread that `start_thread` started, its `on_end` is a list of clean-ups.

A set of thread ids would not do: uWSGI forks without Python's hooks, and a worker's threads then
get the ids that ours had in the master.
"""


os.register_at_fork(after_in_child=lambda: this_thread.__dict__.pop("on_end", None))


_running: dict[object, int] = {}  # the process id for each of our threads, until its last line
_ended: deque[int] = deque(maxlen=64)  # the system's ids of the latest threads to pass that line


def start_thread(target: Callable[[], None]) -> None:
    """Start a daemon thread in one step: an interrupt can't catch it half started."""
    is_ours = "on_end" in this_thread.__dict__
    hub, name = this_thread.application_hub if is_ours else current_hub(), object()
    if hub is not None and not is_ours:
        inbox_of(hub)  # for `spawn_in`, which can't make one from the new thread
    try:
        _running[name] = os.getpid()
        _start_new_thread(_run_own_thread, (target, hub, name))
    except BaseException:
        _running.pop(name, None)
        raise


def _run_own_thread(target: Callable[[], None], hub: Any, name: object) -> None:
    this_thread.application_hub = hub
    this_thread.on_end = []
    try:
        target()
    finally:
        _ended.append(_thread.get_native_id())
        _running.pop(name, None)


def has_own_threads() -> bool:
    """A thread needs the GIL also after its last line. Only Linux tells when that is over."""
    if os.getpid() in _running.copy().values():
        return True
    return True in [os.path.exists(f"/proc/self/task/{each}") for each in _ended.copy()]


def application_hub() -> Any:
    """On a thread of ours under gevent's patch, the live hub that it works for. Otherwise None."""
    hub = this_thread.application_hub if "on_end" in this_thread.__dict__ else None
    return hub if hub is not None and hub.loop is not None and is_patched() else None


def spawn_in(hub: Any, function: Callable[[], None]) -> None:
    """Start a greenlet in another thread's hub, unless that hub has ended."""
    pid = os.getpid()

    def run() -> None:
        if os.getpid() == pid:  # a forked child inherits the hub's pending work
            function()

    if hub.loop is not None:
        inbox_of(hub).post(sys.modules["gevent"].spawn, run)


def caller() -> object:
    """An object that stands for the running greenlet or thread. A thread's id could be reused."""
    greenlet = current_greenlet()
    if greenlet is not None and greenlet.parent is not None:
        return greenlet
    return this_thread.__dict__


def running_task() -> tuple[int, object]:
    """The running thread's id, and its running greenlet if it has a hub.

    Without a hub the greenlet is left out: collecting a plain thread's greenlet after the thread's
    end can crash Python.
    """
    return thread_id(), None if current_hub() is None else current_greenlet()


def current_frames() -> dict[int, FrameType]:
    """Each thread's frame, by its id.

    Python 3.11 can deadlock if it collects garbage while it lists them (CPython's gh-106883).
    """
    if not gc.isenabled():
        return sys._current_frames()
    # One expression of C calls, so no interrupt, fork or other thread finds the collector off.
    steps: list[Any] = [gc.disable, sys._current_frames, gc.enable]
    frames: dict[int, FrameType] = [*map(call, steps)][1]
    return frames


def prepare_for_socket() -> None:
    """Raise OSError if the process is out of file descriptors.

    Later, that would look like an unknown host name, or make libev abort the whole process
    while it builds this thread's hub.
    """
    with ExitStack() as spare:  # file objects, since gevent's os.close closes only later
        for _ in range(4):
            spare.enter_context(open(os.devnull, "rb", buffering=0))
    if is_patched():
        sys.modules["gevent"].get_hub()


def tidy_up_thread() -> None:
    """Run this thread's clean-ups, and drop what gevent and `logging` made for it."""
    for clean_up in this_thread.__dict__.get("on_end", ()):
        clean_up()
    if (hub := current_hub()) is not None:
        inbox_of(hub).close()
        hub.destroy(destroy_loop=True)
        if hub:  # destroy() can leave its greenlet suspended, which nothing would ever collect
            hub.throw()
    threading._active.pop(thread_id(), None)  # type: ignore[attr-defined]


def is_patched() -> bool:
    """Whether sockets are gevent's, and so belong to the hub of the thread that made them."""
    ask = getattr(sys.modules.get("gevent.monkey"), "is_module_patched", None)
    return ask is not None and bool(ask("socket"))


def is_patched_by_eventlet() -> bool:
    ask = getattr(sys.modules.get("eventlet.patcher"), "is_monkey_patched", None)
    return ask is not None and bool(ask("thread"))


IMPORTED_UNDER_EVENTLET = is_patched_by_eventlet()


def current_hub() -> Any:
    """This thread's gevent hub, or None if it has none yet."""
    try:
        is_imported = "gevent._hub_local" in sys.modules
        return sys.modules["gevent._hub_local"].get_hub_if_exists() if is_imported else None
    except AttributeError:
        return None


def current_greenlet() -> Any:
    """The running greenlet, or None in a program without greenlets."""
    try:
        return sys.modules["greenlet"].getcurrent() if "greenlet" in sys.modules else None
    except (AttributeError, RuntimeError):  # greenlet raises the latter while Python exits
        return None
