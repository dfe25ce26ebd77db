"""A caller's wait for work that one of our threads does for it."""

from .._errors import LockUsageError
from .bell import bell_for_caller
from .process import this_process

LOOK_UP_EVERY = 0.25


class Errand:
    """It has no deadline: the work's sockets have theirs, which a stalled hub can't make expire."""

    __slots__ = ("_process", "bell", "is_done")

    def __init__(self) -> None:
        self.bell = bell_for_caller()
        self.is_done = False
        self._process = this_process()

    def finish(self) -> None:
        self.is_done = True
        self.bell.ring()

    def nap(self, seconds: float = LOOK_UP_EVERY) -> None:
        """Sleep until the bell rings, or for `seconds`."""
        self.bell.wait(seconds)
        if (
            self._process is not this_process()
        ):  # a greenlet runs on in the child, and the thread doesn't
            raise LockUsageError("the process forked during this call, which stays the parent's")
