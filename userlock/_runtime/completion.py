"""A caller's wait for work that one of our threads does for it."""

from .._errors import LockUsageError
from .parker import Parker, parker_for_caller
from .process import this_process

FORK_CHECK_INTERVAL = 0.25


class Completion:
    """It has no deadline: the work's sockets have theirs, which a stalled hub can't make expire."""

    __slots__ = ("_process", "is_done", "parker")

    def __init__(self, parker: Parker | None = None) -> None:
        self.parker = parker or parker_for_caller()
        self.is_done = False
        self._process = this_process()

    def finish(self) -> None:
        self.is_done = True
        self.parker.unpark()

    def sleep(self, seconds: float = FORK_CHECK_INTERVAL) -> None:
        """Until the caller is unparked, or for `seconds`."""
        self.parker.park(seconds)
        # A greenlet runs on in a forked child, and the thread that it waits for does not.
        if self._process is not this_process():
            raise LockUsageError("the process forked during this call, which stays the parent's")
