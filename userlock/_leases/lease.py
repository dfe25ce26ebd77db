"""What a hold knows about its lock."""

from collections.abc import Sequence
from typing import Any

from .._acquisition.acquisition import Acquisition
from .._acquisition.manager import LockManager
from .._acquisition.states import OVER, State
from .._mode import Mode
from .._runtime.blocking import Reentered, may_block
from .._user import User


class Lease:
    """One hold's share in one user's lock, as `UserLock.hold` gives it.

    Reading its properties never asks Redis.
    """

    _is_kept = False  # it stands for a transaction that has outlived its hold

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
        # The user as the hold named it. The acquisition may be of another spelling of its id.
        self._user = acquisition.user if acquisition else None
        self._key = ""
        self._versions: Any = None  # its `Versions`, if its commits are checked
        self._waited = 0.0
        self._is_open = True
        self._is_covered = True  # False if it asked for more than the hold that it re-entered
        self._left_intact = False  # it ended inside another hold, so a later loss is not its own

    @property
    def user(self) -> User | None:
        """The `User` whose lock this is, or None if the hold is anonymous."""
        return self._user

    @property
    def locked(self) -> bool:
        """Whether the hold has the lock that it asked for, right now.

        It is False if the hold is anonymous, has failed open, or runs without that lock in the
        mode OBSERVE or OFF, and once the lease is released or lost.
        """
        if not self._is_open or self._acquisition is None or self.lost:
            return False
        return self._is_covered and {each.state for each in self._all()} == {State.HELD}

    @property
    def degraded(self) -> bool:
        """Whether the hold runs without the lock because Redis was down (it has failed open)."""
        return True in [each.outage is not None for each in self._all()]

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
        """Release this user at once, even if the hold's writes are not committed yet.

        It is safe to repeat, and raises no error of Redis.
        """
        is_last = self._acquisition is not None and not self._others()
        release([self, *(self._sharers() if is_last else ())])

    def __repr__(self) -> str:
        if self._acquisition is None:
            return "<Lease anonymous>"
        state = "degraded" if self.degraded else "locked" if self.locked else "unlocked"
        state = "lost" if self.lost else state if self._is_open else "released"
        return f"<Lease {self._key!r} {state}>"

    def _check_may_go_on(self) -> None:
        """With checked commits, a hold that has lost its lock is safe until one is refused."""
        if self._versions is None:
            self.check()
        elif self._versions.is_refused:
            raise self._versions.refusal()

    def _sharers(self) -> "list[Lease]":
        """The other leases on its acquisition."""
        leases = self._acquisition.leases.copy() if self._acquisition else ()
        return [each for each in leases if isinstance(each, Lease) and each is not self]

    def _others(self) -> "list[Lease]":
        """Those of them that belong to a running hold."""
        return [each for each in self._sharers() if not each._is_kept]

    def _all(self) -> list[Acquisition]:
        """Its acquisition, and that of any other spelling of its user's id."""
        return [self._acquisition, *self._acquisition.other_spellings] if self._acquisition else []

    def _close(self) -> list[Acquisition]:
        """End this lease. The one call that ends an acquisition's last gets what to release."""
        was_open, self._is_open = self._is_open, False
        self._holdings.pop(self, None)
        acquisition = self._acquisition
        if acquisition is None or acquisition.is_inherited:
            return []
        is_last = acquisition.remove_lease(self)
        if acquisition.state in OVER:
            for other in acquisition.other_spellings:
                other.remove_lease(acquisition)
        elif was_open and self._others():
            self._left_intact = not acquisition.loss()
        return self._all()[::-1] if is_last else []


def release(leases: Sequence[Lease]) -> None:
    """End leases, and wait for the store's answer."""
    try:
        if not may_block():
            raise Reentered
        by_manager: dict[LockManager, list[Acquisition]] = {}
        for lease in leases:
            if acquisitions := lease._close():
                by_manager.setdefault(lease._manager, []).extend(acquisitions)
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
        for acquisition in reversed(lease._all()):
            if acquisition.state is State.RELEASING and not acquisition.is_inherited:
                lease._manager.releaser.release_later(acquisition)
