"""`userlock run`: a command under a user's lock."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

from .._acquisition.acquisition import Loss
from .._api.lock import UserLock
from .._leases.lease import Lease
from .._runtime.clock import now
from .._user import MAX_NAME_LENGTH, User
from . import child
from .output import complain


def run_command(locks: UserLock, user: User, command: list[str], wait: float) -> int:
    """Returns the command's exit status, in the way of a shell."""
    label = f"userlock run {Path(command[0]).name}"[:MAX_NAME_LENGTH]
    with locks.hold(user, wait=wait, max_hold=None, label=label) as lease, ExitStack() as stack:
        environment = {**os.environ, "USERLOCK_FENCE": str(lease.fence or "")}
        try:
            running = stack.enter_context(child.started(command, environment))
        except OSError as error:
            complain(f"could not run {command[0]!r}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        # A Quorum's grants may be so short that the usual notice would never fit into one.
        notice = min(child.KILL_AFTER, locks._manager().store.longest_grant / 3)
        status = running.wait(lambda: _will_last(lease, notice), notice)
    lease.check()
    if status == -signal.SIGINT:  # a shell stops its loop only for a command that dies of it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status if status >= 0 else 128 - status


def _will_last(lease: Lease, notice: float) -> bool:
    """Whether there would be time to stop the command before another request can enter."""
    acquisition = lease._acquisition
    assert acquisition is not None and acquisition.entered_at is not None
    # A woken waiter counts on less at first, until its claim has been answered.
    is_settled = now() > acquisition.entered_at + notice
    if is_settled and acquisition.lasts_until < now() + notice:
        acquisition.lose(Loss.EXPIRED)
    return not lease.lost
