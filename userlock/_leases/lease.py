"""What a hold knows about its lock."""

from collections.abc import Sequence
from typing import Any

from .._acquisition.acquisition import Acquisition
from .._acquisition.manager import LockManager
from .._acquisition.states import State
from .._mode import Mode
from .._runtime.blocking import Reentered, may_block
from .._user import User


class Lease:
    """One hold's share in one user's lock, as `UserLock.hold` gives it.

    Reading its properties never asks Redis.
    """

    __slots__ = (
        "_acquisition", "_holdings", "_is_covered", "_is_open", "_left_intact", "_manager",
        "_namespace", "_owner", "_versions", "_waited",
    )  # fmt: skip

    def __init__(
        self,
        manager: LockManager,
        namespace: str,
        owner: object,
        holdings: "dict[Lease, None]",
        acquisition: Acquisition | None,
    ) -> None:
        self._manager = manager  # the one that took the lock, also if another has re-entered it
        self._namespace = namespace
        self._owner = owner
        self._holdings = holdings  # its owner's open leases
        self._acquisition = acquisition  # None when anonymous
        self._versions: Any = None  # its `Versions`, if its commits are checked
        self._waited = 0.0
        self._is_open = True
        self._is_covered = True  # False if it asked for more than the hold that it re-entered
        self._left_intact = False  # it ended inside another hold, so a later loss is not its own

    @property
    def user(self) -> User | None:
        """The `User` whose lock this is, or None if the hold is anonymous."""
        return self._acquisition.user if self._acquisition else None

    @property
    def locked(self) -> bool:
        """Whether the hold has the lock that it asked for, right now.

        It is False if the hold is anonymous, has failed open, or runs without that lock in the
        mode OBSERVE or OFF, and once the lease is released or lost.
        """
        if not self._is_open or self._acquisition is None or self.lost:
            return False
        return self._is_covered and self._acquisition.state is State.HELD

    @property
    def degraded(self) -> bool:
        """Whether the hold runs without the lock because Redis was down (it has failed open)."""
        return self._acquisition is not None and self._acquisition.outage is not None

    @property
    def lost(self) -> bool:
        """Whether the lease ended before its hold did. Loss is final."""
        if self._acquisition is None or self._left_intact or not self._acquisition.loss():
            return False
        self._manager.reporter.report_loss(self._acquisition)
        return True

    @property
    def fence(self) -> int | None:
        """A number that is greater for each later hold that conflicts with this one.

        Another system can use it to reject the writes of an earlier holder. It is None for a shared
        hold, on a `Quorum`, and if the hold started without the lock.
        """
        if self._acquisition is None or self._acquisition.options.shared:
            return None
        return self._acquisition.fence or None

    @property
    def waited(self) -> float:
        """The seconds that were spent getting the lock."""
        return self._waited

    def check(self) -> None:
        """Raise `LockLost` if the lease is lost. Call it before an effect that can't be undone.

        It raises only in the mode ENFORCE.
        """
        if self._acquisition and self.lost and self._acquisition.mode is Mode.ENFORCE:
            raise self._acquisition.lost_error()

    def release(self) -> None:
        """Release this user early. It is safe to repeat, and raises no error of Redis."""
        release([self])

    def __repr__(self) -> str:
        if self._acquisition is None:
            return "<Lease anonymous>"
        state = "degraded" if self.degraded else "locked" if self.locked else "unlocked"
        state = "lost" if self.lost else state if self._is_open else "released"
        return f"<Lease {self._acquisition.request.key!r} {state}>"

    def _check_may_go_on(self) -> None:
        """With checked commits, a hold that has lost its lock is safe until one is refused."""
        if self._versions is None:
            self.check()
        elif self._versions.is_refused:
            raise self._versions.refusal()

    def _close(self) -> Acquisition | None:
        """End this lease. Returns the acquisition to the one call that ends its last lease."""
        was_open, self._is_open = self._is_open, False
        self._holdings.pop(self, None)
        acquisition = self._acquisition
        if acquisition is None or acquisition.is_inherited:
            return None
        if acquisition.remove_lease(self):
            return acquisition
        if was_open and acquisition.leases:
            self._left_intact = not acquisition.loss()
        return None


def release(leases: Sequence[Lease]) -> None:
    """End leases, and wait for the store's answer."""
    try:
        if not may_block():
            raise Reentered
        by_manager: dict[LockManager, list[Acquisition]] = {}
        for lease in leases:
            if acquisition := lease._close():
                by_manager.setdefault(lease._manager, []).append(acquisition)
        for manager, acquisitions in by_manager.items():
            manager.releaser.release(acquisitions)
    except Reentered:
        release_later(leases)
    except BaseException:
        release_later(leases)
        raise


def release_later(leases: Sequence[Lease]) -> None:
    """End leases without blocking. Safe to repeat, also after a release that was cut short."""
    for lease in leases:
        lease._close()
        acquisition = lease._acquisition
        if acquisition and acquisition.state is State.RELEASING and not acquisition.is_inherited:
            lease._manager.releaser.release_later(acquisition)
