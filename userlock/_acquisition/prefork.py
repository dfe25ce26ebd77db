"""Locks that are taken while uWSGI loads the application, before it forks its workers.

uWSGI forks from C, and does not reset the GIL in the child. If a thread of ours has the GIL at
that moment, or is asking for it, the worker waits for that thread for ever. No hook runs between
the import and the fork. So here every use of the lock ends only once our threads have ended.
"""

import sys
from functools import partial
from os import getpid
from typing import Any

from .._contender import Inspection
from .._runtime import native
from .._runtime.blocking import may_block
from .._runtime.process import PerProcess
from .._runtime.worker import wait_until
from .manager import LockManager
from .states import OVER

TIMEOUTS_TO_WAIT = 10  # each thread has at most a last call or two to make


def is_before_fork() -> bool:
    """Without a master, uWSGI's first process forks the others and then becomes a worker."""
    uwsgi: Any = sys.modules.get("uwsgi")
    if not hasattr(uwsgi, "masterpid"):
        return False
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, getpid())


class Managers:
    """Gives one `UserLock`'s manager for the running process. The arguments are a manager's."""

    def __init__(self, *settings: Any) -> None:
        self._usual = PerProcess(partial(LockManager, *settings))
        self._before_fork = PerProcess(partial(_PreforkManager, *settings))

    def get(self) -> LockManager:
        return self._before_fork.get() if is_before_fork() else self._usual.get()


class _PreforkManager(LockManager):
    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        # Closed parts still serve every call, and keep no thread or connection between calls.
        self._close_all_but_renewers()
        self.releaser.after_release = self._wait_for_threads

    def inspect(self, key: str) -> Inspection:
        try:
            return super().inspect(key)
        finally:
            self._wait_for_threads()

    def _wait_for_threads(self) -> None:
        def is_done() -> bool:
            is_in_use = False in [each.state in OVER for each in self.unfinished.copy()]
            return is_in_use or not native.has_own_threads()

        for renewer in self.renewers.copy().values():
            renewer.end_when_idle()
        if may_block():
            wait_until(is_done, TIMEOUTS_TO_WAIT * self._timeout)
