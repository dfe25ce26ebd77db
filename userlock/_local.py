"""The process's own table of holds, which keeps a user's requests apart while failing open."""

from time import monotonic

from ._hold import Hold
from ._runtime import native
from ._runtime.blocking import unheld
from ._runtime.process import PerProcess


class LocalTable:
    """Every hold stands here until its block ends, lost or not, but no longer than max_hold."""

    def __init__(self) -> None:
        self._mutex = native.new_reentrant_lock()
        # For each user, its holds in arrival order, and whether each has entered its block.
        self._users: dict[tuple[str, str], dict[Hold, bool]] = {}

    def enter(self, hold: Hold) -> bool:
        """Enter if nothing is in the way. Otherwise take a place, to be rung when one leaves."""
        hold.listed = True
        alone = {hold: True}
        if self._users.setdefault(hold.name, alone) is alone:  # one step, so it needs no mutex
            return True
        with unheld(self._mutex):
            holds = self._users.setdefault(hold.name, {})
            holds.setdefault(hold, False)
            earlier = True
            for other, entered in holds.items():
                if other is hold:
                    earlier = False
                elif _is_in_the_way(other, hold, entered=entered, earlier=earlier):
                    return False
            holds[hold] = True
            return True

    def running(self, name: tuple[str, str]) -> list[Hold]:
        """A user's holds that are inside their blocks."""
        with unheld(self._mutex):
            holds = self._users.get(name, {})
            return [hold for hold, entered in holds.items() if entered and not hold.ended]

    def waiters_ahead_of(self, hold: Hold) -> int:
        with unheld(self._mutex):
            holds = self._users[hold.name]
            waiting = [each for each, entered in holds.items() if not entered and not each.ended]
            return waiting.index(hold)

    def leave(self, hold: Hold) -> None:
        with unheld(self._mutex):
            if (holds := self._users.get(hold.name)) is None:
                return
            holds.pop(hold, None)
            if not holds:
                del self._users[hold.name]
            for other in holds:
                if not holds[other]:
                    other.request.wake()


def _is_in_the_way(other: Hold, hold: Hold, *, entered: bool, earlier: bool) -> bool:
    if other.ended or not other.request.scope.conflicts_with(hold.request.scope):
        return False
    if not entered:
        return earlier and hold.degraded and other.degraded
    # Between two granted holds the store has decided, also if one of them is lost.
    return (hold.degraded or other.degraded) and monotonic() < other.cap


table = PerProcess(LocalTable)
