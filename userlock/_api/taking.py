"""A hold's wait for one user, and the start of its handler's time."""

from functools import partial

from .._acquisition.acquire import Acquirer
from .._acquisition.acquisition import Acquisition
from .._acquisition.manager import LockManager
from .._acquisition.states import State
from .._acquisition.wait import Wait
from .._leases import freshness, keeping
from .._leases.lease import Lease
from .._leases.ownership import owned
from .._runtime.clock import now

LISTENERS_PATIENCE = 60.0


def take(lease: Lease, wait: Wait, *, may_be_out_of_order: bool) -> None:
    main, *others = lease._all()
    is_in_order = (
        partial(_is_in_order, main.request.key, lease._namespace) if may_be_out_of_order else None
    )
    has_slept = False

    def before_sleep() -> None:
        nonlocal has_slept
        has_slept = True
        later = keeping.kept_for_caller(lambda name: name >= main.name)
        keeping.release_early(later, "waiting for another user while keeping it could deadlock")
        freshness.before_wait()

    try:
        for each in (main, *others):
            Acquirer(lease._manager, each, wait, is_in_order, before_sleep).acquire()
            main.waited, main.overlap = each.waited, main.overlap or each.overlap
            main.blocked_by = main.blocked_by or each.blocked_by
    finally:
        if has_slept:
            freshness.after_wait()
    lease._waited = main.waited


def start_handlers_time(manager: LockManager, taken: list[Acquisition]) -> None:
    """max_hold counts from when the last user is taken, less the time in listeners."""
    starts_at = taken[-1].asked_at
    if manager.reporter.listeners:
        # The pause has a limit, or a listener that hangs would keep the lock for good.
        manager.restart_max_hold(taken, starts_at + LISTENERS_PATIENCE)
        paused_at = now()
        for acquisition in [each for each in taken if each.main is None]:
            manager.reporter.report_start(acquisition)
        starts_at += min(now() - paused_at, LISTENERS_PATIENCE)
    if manager.reporter.listeners or taken[1:]:  # else it began at that time already
        manager.restart_max_hold(taken, starts_at)


def _is_in_order(key: str, namespace: str) -> bool:
    """If everybody waits only for a key greater than all that they hold, there is no cycle.

    This looks at every lease of the caller's, so it is put off until `key` proves busy.
    """
    held = [lease._acquisition for lease in owned(namespace)]
    keys = [each.request.key for each in held if each and each.state is not State.UNLOCKED]
    return key >= max(keys, default="")
