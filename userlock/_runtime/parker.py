"""Puts one thread or greenlet to sleep, until any other wakes it.

An `unpark` that comes before the `park` is kept. Several may merge into one, so a sleeper looks
again at what it waits for.
"""

import sys
from math import inf
from typing import Any, Protocol

from . import native
from .clock import now
from .inbox import inbox_of

# A signal that the system gives to another thread does not wake the main one, which must handle it.
SIGNAL_CHECK_INTERVAL = 1.0


class Parker(Protocol):
    def unpark(self) -> None: ...

    def park(self, seconds: float | None = None) -> None: ...


class ThreadParker:
    """Puts the whole thread to sleep."""

    __slots__ = ("_blocked",)

    def __init__(self) -> None:
        self._blocked = native.new_lock()
        self._blocked.acquire()

    def unpark(self) -> None:
        try:  # noqa: SIM105  (suppress() would delay each hand-over)
            self._blocked.release()
        except RuntimeError:  # unparked already
            pass

    def park(self, seconds: float | None = None) -> None:
        left = inf if seconds is None else seconds
        deadline = now() + left
        while not self._blocked.acquire(timeout=max(min(left, SIGNAL_CHECK_INTERVAL), 0)):
            if (left := deadline - now()) <= 0:
                return


class GreenletParker:
    """Lets the thread's other greenlets run."""

    __slots__ = ("_hub", "_inbox", "_is_unparked", "_sleeper")

    def __init__(self) -> None:
        self._hub = sys.modules["gevent.hub"].get_hub()
        self._inbox = inbox_of(self._hub)
        self._is_unparked = False
        self._sleeper: Any = None

    def unpark(self) -> None:
        self._is_unparked = True
        sleeper, loop = self._sleeper, self._hub.loop  # no loop once the sleeper's thread has ended
        if sleeper is not None and loop is not None:
            if native.thread_id() == self._hub.thread_ident:
                loop.run_callback(sleeper.switch, None)
            else:
                self._inbox.post(sleeper.switch, None)

    def park(self, seconds: float | None = None) -> None:
        # A Waiter ignores a switch that comes after its greenlet has gone on.
        sleeper = self._sleeper = sys.modules["gevent.hub"].Waiter(self._hub)
        try:
            if self._is_unparked:
                return
            if seconds is None:
                sleeper.get()
                return
            loop, interval = self._hub.loop, SIGNAL_CHECK_INTERVAL
            with loop.timer(max(seconds, 0)) as timer, loop.timer(interval, interval) as check:
                timer.start(sleeper.switch, None, update=True)
                check.start(lambda: None)  # any Python code runs the signal handlers
                sleeper.get()
        finally:
            self._sleeper, self._is_unparked = None, False


def parker_for_caller() -> Parker:
    # Even without the patch, a waiting greenlet must let the one that holds the lock run.
    if native.is_patched() or native.current_hub() is not None:
        return GreenletParker()
    return ThreadParker()
