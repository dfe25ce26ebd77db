"""Keeps a user locked after its hold, until what the hold wrote is committed or rolled back."""

import logging
from collections.abc import Callable, Sequence

from .._acquisition.acquisition import Acquisition
from .._acquisition.states import State
from .._log import log_sparingly
from .._mode import Mode
from .._options import Options
from .._runtime.clock import now
from .._runtime.finalizers import is_in_finalizer
from .._runtime.native import caller
from .._runtime.process import PerProcess
from .._runtime.worker import Worker
from .._stores.base import margin
from .lease import Lease, release, release_later
from .units import UnitOfWork, units_of_caller

MOST_KEPT = 100  # users, for one unit of work


class Kept(Lease):
    """The lease that a unit of work has in place of a hold that has ended."""

    _is_kept = True
    ends_at = 0.0


def keep(leases: Sequence[Lease]) -> None:
    """Call this just before a hold's leases end."""
    own: list[Lease] = []
    changed: dict[UnitOfWork, int] = {}
    # A finalizer may run amid another request, whose sessions say nothing about this hold.
    if (units := units_of_caller()) and not is_in_finalizer():
        own = [each for each in leases if each._owner is caller() and each._is_open]
        changed = {unit: unit._generation for unit in units if own and unit.has_changes()}
    for lease in leases:
        if (acquisition := lease._acquisition) and (changed or acquisition.units):
            is_last = lease._is_open and set(lease._others()) <= {*leases}
            if is_last and acquisition.mode is not Mode.OFF:
                _keep_for_units(lease, acquisition, changed)
    for unit in changed:
        unit._expect_flush(own)


def kept_for_caller(is_wanted: Callable[[tuple[str, str]], bool]) -> list[Acquisition]:
    """Those that have no hold, and are kept only for units of work of the caller's request.

    `is_wanted` chooses among them by name.
    """
    if not (units := units_of_caller()):
        return []
    mine = [unit._kept.copy() for unit in units if unit._kept and unit._is_of_this_request()]
    found = [kept._acquisition for leases in mine for kept in leases]
    wanted = {each for each in found if each and is_wanted(each.name)}
    return [each for each in wanted if not each.leases.copy().difference(*mine)]


def lease_to_take_again(kept: list[Acquisition], options: Options, mode: Mode) -> Lease | None:
    """Of a user who is kept for the caller. What would be in a new hold's way is released."""
    for acquisition in kept:
        scope, lease = acquisition.request.scope, next(iter(acquisition.leases.copy()), None)
        fits = acquisition.mode is mode and scope.covers(options.scope) and not acquisition.loss()
        has_time = acquisition.max_hold_at >= now() + options.max_hold / 2
        if fits and has_time and isinstance(lease, Lease):
            return lease
    in_the_way = [each for each in kept if _is_in_the_way(each, options)]
    release_early(in_the_way, "its caller has taken it again on other terms")
    return None


def _is_in_the_way(kept: Acquisition, options: Options) -> bool:
    scope = kept.request.scope
    # A hold that can't wait is refused if anyone has queued behind the kept user.
    return scope.conflicts_with(options.scope) or scope.covers(options.scope) or not options.wait


def release_early(acquisitions: Sequence[Acquisition], reason: str) -> None:
    kept = [lease for each in acquisitions for lease in each.leases.copy() if type(lease) is Kept]
    if kept:
        _log_early_release(kept[0], reason)
        release(kept)


def _keep_for_units(lease: Lease, acquisition: Acquisition, changed: dict[UnitOfWork, int]) -> None:
    written = {reference(): at for reference, at in acquisition.units.copy().items()}
    for unit, generation in (written | changed).items():
        is_locked = not acquisition.loss() and acquisition.state in (State.HELD, State.DEGRADED)
        if unit is not None and unit._generation == generation and is_locked:
            _keep_for(unit, generation, lease, acquisition)


def _keep_for(unit: UnitOfWork, generation: int, lease: Lease, acquisition: Acquisition) -> None:
    earlier = [each for each in acquisition.leases.copy() if each in unit._kept]
    kept = Kept(lease._manager, lease._namespace, None, unit._kept, acquisition)
    kept._key, kept._versions = lease._key, lease._versions
    length = acquisition.request.lease
    kept.ends_at = min(now() + length, acquisition.max_hold_at - 4 * margin(length))
    # The timer comes first, so that wherever an interrupt lands, something ends the lease.
    _timer.get().watch(kept)
    unit._kept[kept] = None
    acquisition.add_lease(kept)
    if unit._generation != generation or not kept._is_open:  # it has ended on another thread
        release([kept])
    release([each for each in earlier if isinstance(each, Kept)])
    if len(unit._kept) > MOST_KEPT:
        oldest = [*unit._kept][:1]
        _log_early_release(oldest[0], f"a transaction keeps at most {MOST_KEPT} users")
        release(oldest)


def _log_early_release(kept: Lease, reason: str) -> None:
    label = kept._acquisition and kept._acquisition.options.label
    message = f"%r was released before the writes of %r were committed, as {reason}"
    log_sparingly(message, kept._key, label, level=logging.WARNING)


class _Timer:
    """Ends the keeping for a transaction that nobody ends."""

    def __init__(self) -> None:
        self._watched: dict[Kept, None] = {}
        self._worker = Worker(self._step)
        self._worker.stop(patience=0)  # no UserLock closes it, so its thread must not linger

    def watch(self, kept: Kept) -> None:
        self._watched[kept] = None
        self._worker.wake_by(kept.ends_at)

    def _step(self) -> float | None:
        for kept in self._watched.copy():
            if kept._is_open and now() >= kept.ends_at:
                if not kept._others():  # else the caller has taken the user again
                    _log_early_release(kept, "its transaction stayed open for too long")
                release_later([kept])
            if not kept._is_open:
                del self._watched[kept]
        return min([each.ends_at for each in self._watched.copy()], default=None)


_timer = PerProcess(_Timer)
