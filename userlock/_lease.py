"""What a block knows about its lock."""

from collections.abc import Sequence
from os import getpid

from ._engine import Engine
from ._hold import Hold
from ._runtime.blocking import Reentered, may_block
from ._user import User


class Lease:
    """One block's hold on one user. `UserLock` makes these; nothing here asks Redis."""

    __slots__ = (
        "_engine",
        "_hold",
        "_holdings",
        "_left_intact",
        "_namespace",
        "_open",
        "_owner",
        "_waited",
    )

    def __init__(
        self,
        engine: Engine,
        namespace: str,
        owner: object,
        holdings: "dict[Lease, None]",
        hold: Hold | None,
    ) -> None:
        self._engine = engine
        self._namespace = namespace
        self._owner = owner
        self._holdings = holdings  # its owner's open leases
        self._hold = hold  # None when anonymous
        self._waited = 0.0
        self._open = True
        self._left_intact = False

    @property
    def user(self) -> User | None:
        """Whose lock this is, or None when anonymous."""
        return self._hold.user if self._hold else None

    @property
    def locked(self) -> bool:
        """False when anonymous, failed open, released or lost."""
        return self._open and self._hold is not None and not self.degraded and not self.lost

    @property
    def degraded(self) -> bool:
        """True when the block runs under fail-open."""
        return self._hold is not None and self._hold.degraded

    @property
    def lost(self) -> bool:
        """Whether the lease ended before its block did. Loss is final."""
        if self._hold is None or self._left_intact or not self._hold.loss():
            return False
        self._hold.report_loss()
        return True

    @property
    def fence(self) -> int | None:
        """A number that grows with each conflicting grant. None if shared, degraded or Quorum."""
        hold = self._hold
        if hold is None or hold.degraded or hold.options.shared:
            return None
        return hold.request.fence or None

    @property
    def waited(self) -> float:
        """The seconds spent getting the lock."""
        return self._waited

    def check(self) -> None:
        """Raise `LockLost` if the lease is lost. Call it just before a commit."""
        if (hold := self._hold) and self.lost:
            raise hold.lost_error()

    def release(self) -> None:
        """End this block's hold early. Safe to repeat, and never raises for Redis's sake."""
        release([self])

    def __repr__(self) -> str:
        if self._hold is None:
            return "<Lease anonymous>"
        state = "degraded" if self.degraded else "locked"
        state = "lost" if self.lost else state if self._open else "released"
        return f"<Lease {self._hold.request.key!r} {state}>"

    def _close(self) -> Hold | None:
        """End this level, and return the hold if no level is left. Safe to repeat."""
        was_open, self._open = self._open, False
        self._holdings.pop(self, None)
        hold = self._hold
        if hold is None or hold.request.process.pid != getpid():
            return None
        hold.drop_level(self)
        if was_open and not hold.ended:
            self._left_intact = not hold.loss()
        return hold if hold.ended else None


def release(leases: Sequence[Lease]) -> None:
    """End leases, and wait for the answer. A re-entered one may be another `UserLock`'s."""
    try:
        if not may_block():
            abandon(leases)
        by_engine: dict[Engine, list[Hold]] = {}
        for lease in leases:
            if lease._open and (hold := lease._close()):
                by_engine.setdefault(lease._engine, []).append(hold)
        for engine, holds in by_engine.items():
            engine.release(holds)
    except Reentered:
        abandon(leases)
    except BaseException:
        abandon(leases)
        raise


def abandon(leases: Sequence[Lease]) -> None:
    """End leases without blocking. Safe to repeat, also after a release that was cut short."""
    for lease in leases:
        if hold := lease._close():
            lease._engine.abandon(hold)
