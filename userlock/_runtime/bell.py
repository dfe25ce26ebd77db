"""A wake-up call for one sleeper, from any thread or greenlet.

A ring that comes early is kept. Rings may merge, so a sleeper looks again at what it waits for.
"""

from contextlib import suppress
from typing import Protocol

from . import native


class Bell(Protocol):
    def ring(self) -> None: ...

    def wait(self, seconds: float | None = None) -> None: ...


class ThreadBell:
    """Puts the whole thread to sleep."""

    __slots__ = ("_silent",)

    def __init__(self) -> None:
        self._silent = native.new_lock()
        self._silent.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # rung already
            self._silent.release()

    def wait(self, seconds: float | None = None) -> None:
        self._silent.acquire(timeout=-1 if seconds is None else max(seconds, 0))


class GreenletBell:
    """Lets the thread's other greenlets run."""

    __slots__ = ("_hub", "_rung", "_thread")

    def __init__(self) -> None:
        from gevent import get_hub
        from gevent.event import Event

        self._hub = get_hub()
        self._rung = Event()
        self._thread = native.thread_id()

    def ring(self) -> None:
        if native.thread_id() == self._thread:
            self._rung.set()
        elif (loop := self._hub.loop) is not None:  # None once the sleeper's thread has ended
            loop.run_callback_threadsafe(self._rung.set)

    def wait(self, seconds: float | None = None) -> None:
        self._rung.wait(seconds)
        self._rung.clear()


def bell_for_caller() -> Bell:
    # Even without the patch, a waiting greenlet must let the one that holds the lock run.
    if native.is_patched() or native.current_hub() is not None:
        return GreenletBell()
    return ThreadBell()
