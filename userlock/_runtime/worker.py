"""A native background thread that exists only while it has work."""

import atexit
import weakref
from collections.abc import Callable
from math import inf

from .._log import log
from . import native
from .blocking import may_block
from .clock import now
from .parker import ThreadParker, parker_for_caller
from .process import PerProcess

# This is sooner than a woken waiter's first renewal, so its entry need not wake the renewer.
LONGEST_SLEEP = 0.3
LINGER = 10.0  # an idle thread ends after so many seconds


class Worker:
    """Calls `step` again and again. It returns when it is next due, or None when idle.

    Waking takes no lock, so it is safe from a finalizer and from an interrupted caller.
    `on_thread_end` runs in the thread, and `on_process_exit` in the main one.
    """

    def __init__(
        self,
        step: Callable[[], float | None],
        *,
        on_thread_end: Callable[[], None] = lambda: None,
        on_process_exit: Callable[[], None] = lambda: None,
    ) -> None:
        self._step = step
        self._on_thread_end = on_thread_end
        self._on_process_exit = on_process_exit
        self._parker = ThreadParker()
        self._only_thread = native.new_lock()  # threads started in a race run one after the other
        self._running = False
        self._stopping = False
        self.wakes_at = inf
        _workers.get()[self] = None

    def wake(self) -> None:
        self._parker.unpark()
        if not self._running:
            try:
                self._running = True
                native.start_thread(self._main)
            except BaseException:
                self._running = False
                raise

    def wake_by(self, moment: float) -> None:
        """Have a step start no later than `moment`, at no cost if one will anyway."""
        if moment <= self.wakes_at:
            self.wake()

    def stop(self, patience: float) -> None:
        """From now on, end the thread as soon as it is idle. Wait a while for that."""
        self._stopping = True
        self._parker.unpark()
        wait_until(lambda: not self._running and not self._only_thread.locked(), patience)

    def _main(self) -> None:
        with self._only_thread:
            try:
                while True:
                    self._running = True
                    self._work_until_idle()
                    self._running = False
                    self.wakes_at = inf
                    # Whoever added work just before those two lines saw a running thread, and
                    # started no other.
                    if self._step_safely() is None:
                        return
            finally:
                self._on_thread_end()
                native.tidy_up_thread()

    def _work_until_idle(self) -> None:
        last_busy = now()
        while True:
            # Set before the step: a caller whose work the step misses compares its time with this.
            self.wakes_at = now() + LONGEST_SLEEP
            due = self._step_safely()
            if due is not None:
                last_busy = now()
                self.wakes_at = min(self.wakes_at, due)
            elif self._stopping or now() > last_busy + LINGER:
                return
            self._parker.park(self.wakes_at - now())

    def _step_safely(self) -> float | None:
        try:
            return self._step()
        except BaseException:  # a log handler may raise anything, and this thread must go on
            log.exception("userlock's background work failed, and will be tried again")
            return None if self._stopping else now() + 1


_workers: PerProcess[weakref.WeakKeyDictionary[Worker, None]] = PerProcess(
    weakref.WeakKeyDictionary
)


@atexit.register
def _wind_down() -> None:
    # Newest first, as a worker may leave a last report with one that was made before it.
    for worker in reversed(list(_workers.get())):
        worker._on_process_exit()


def wait_until(condition: Callable[[], bool], patience: float, pace: float = 0.001) -> None:
    """Other greenlets run meanwhile, also without gevent's patch."""
    deadline = now() + patience
    while not condition() and now() < deadline:
        (parker_for_caller() if may_block() else ThreadParker()).park(pace)
