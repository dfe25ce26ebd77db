"""The process's own lock table, which keeps a user's requests apart while Redis is down."""

from .._contender import Contender
from .._runtime import native
from .._runtime.clock import now
from .._runtime.mutex import not_reentrant
from .._runtime.process import PerProcess
from .._stores.waiters import wake
from .acquisition import Acquisition
from .states import OVER, RUNNING, State


class LockTable:
    """An acquisition is in the table from just before its hold starts until its release."""

    def __init__(self) -> None:
        self._mutex, self._is_in_use = native.new_reentrant_lock(), False
        # For each lock, its acquisitions in arrival order, and whether each has been let in.
        self._locks: dict[tuple[str, str], dict[Acquisition, bool]] = {}

    @not_reentrant
    def enter(self, acquisition: Acquisition) -> bool:
        """Let the acquisition in if no other is in its way. Else queue it, until another leaves."""
        others = self._locks.setdefault(acquisition.name, {})
        others.setdefault(acquisition, False)
        is_earlier = True
        for other, is_in in others.items():
            if other is acquisition:
                is_earlier = False
            elif _is_in_the_way(other, acquisition, is_in=is_in, is_earlier=is_earlier):
                return False
        others[acquisition] = True
        return True

    @not_reentrant
    def force(self, acquisition: Acquisition) -> None:
        """Let the acquisition in whatever is in the way."""
        self._locks.setdefault(acquisition.name, {})[acquisition] = True

    @not_reentrant
    def leave(self, acquisition: Acquisition) -> None:
        if (others := self._locks.get(acquisition.name)) is None:
            return
        others.pop(acquisition, None)
        if not others:
            del self._locks[acquisition.name]
            return
        for other, is_in in others.items():
            if not is_in:
                wake(other.request.token)

    @not_reentrant
    def running(self, name: tuple[str, str]) -> list[Acquisition]:
        return [each for each in self._locks.get(name, ()) if each.state in RUNNING]

    def describe(self, name: tuple[str, str]) -> list[Contender]:
        running = self.running(name)
        return [each.request.describe(now() - (each.entered_at or now())) for each in running]

    @not_reentrant
    def waiters_ahead_of(self, acquisition: Acquisition) -> int:
        ahead = 0
        for other, is_in in self._locks[acquisition.name].items():
            if other is acquisition:
                break
            ahead += not is_in and other.state not in OVER
        return ahead


def _is_in_the_way(other: Acquisition, new: Acquisition, *, is_in: bool, is_earlier: bool) -> bool:
    if other.state in OVER or other.state is State.UNLOCKED:
        return False
    if not other.request.scope.conflicts_with(new.request.scope):
        return False
    failing_open = [each.outage is not None for each in (other, new)]
    if not is_in:
        return is_earlier and all(failing_open)
    # The store has decided between two acquisitions that it has granted, also if one is lost.
    return any(failing_open) and now() < other.max_hold_at


table = PerProcess(LockTable)
