"""A wake-up call for one sleeper, from any thread or greenlet.

A ring that comes early is kept. Rings may merge, so a sleeper looks again at what it waits for.
"""

import sys
from contextlib import suppress
from typing import Any, Protocol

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

    __slots__ = ("_hub", "_is_rung", "_sleeper")

    def __init__(self) -> None:
        self._hub = sys.modules["gevent.hub"].get_hub()
        self._is_rung = False
        self._sleeper: Any = None

    def ring(self) -> None:
        self._is_rung = True
        sleeper, loop = self._sleeper, self._hub.loop  # no loop once the sleeper's thread has ended
        if sleeper is not None and loop is not None:
            if native.thread_id() == self._hub.thread_ident:
                loop.run_callback(sleeper.switch, None)
            else:
                loop.run_callback_threadsafe(sleeper.switch, None)

    def wait(self, seconds: float | None = None) -> None:
        # A Waiter ignores a switch that comes after its greenlet has gone on.
        sleeper = self._sleeper = sys.modules["gevent.hub"].Waiter(self._hub)
        try:
            if self._is_rung:
                return
            if seconds is None:
                sleeper.get()
                return
            with self._hub.loop.timer(max(seconds, 0)) as timer:
                timer.start(sleeper.switch, None, update=True)
                sleeper.get()
        finally:
            self._sleeper, self._is_rung = None, False


def bell_for_caller() -> Bell:
    # Even without the patch, a waiting greenlet must let the one that holds the lock run.
    if native.is_patched() or native.current_hub() is not None:
        return GreenletBell()
    return ThreadBell()
