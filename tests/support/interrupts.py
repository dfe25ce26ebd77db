"""Interrupts a request at every point where a signal handler could run."""

import itertools
import sys

from userlock._acquisition.table import table
from userlock._stores.waiters import waiters

from . import OTHER, is_free, until


def press_ctrl_c():
    raise KeyboardInterrupt


class Interrupter:
    """Acts at the nth point where Python runs signal handlers: as a call starts or C returns."""

    def __init__(self, nth, action=press_ctrl_c):
        self._countdown = nth
        self._action = action
        self._test_frame = sys._getframe(1)
        self.fired = False

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and self._is_under_test(frame):
            self._countdown -= 1
            if self._countdown == -1:
                self.fired = True
                self._action()

    def _is_under_test(self, frame):
        # Ours or redis-py's, in the test's own greenlet, and not in a finalizer, which
        # Python lets nothing escape from.
        if not frame.f_globals["__name__"].startswith(("userlock", "redis.connection")):
            return False
        while frame is not None and frame.f_code.co_name not in ("__del__", "inspect"):
            if frame is self._test_frame:
                return True
            frame = frame.f_back
        return False


def interrupt_everywhere(request, check):
    """Run `request` once for each point, and `check` after each run."""
    for nth in itertools.count():
        interrupter = Interrupter(nth)
        kept = None  # a traceback keeps its frames alive, so clean-up can't count on their end
        try:
            sys.setprofile(interrupter)
            request()
        except KeyboardInterrupt as error:
            kept = error
        finally:
            sys.setprofile(None)
        assert interrupter.fired == (kept is not None)
        check()
        if not interrupter.fired:
            assert nth > 50
            return


def assert_nothing_is_left(locks):
    assert locks.current() is None
    until(lambda: is_free(locks) and is_free(locks, OTHER) and not table.get()._locks)
    assert waiters.get() == {}
