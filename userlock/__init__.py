"""Run one user's requests one at a time across a fleet, through a Redis lock."""

import pkgutil

from ._api.lock import UserLock
from ._errors import (
    AnswerLost,
    KeyReused,
    LockBusy,
    LockLost,
    LockTimeout,
    LockUnavailable,
    LockUsageError,
    QueueFull,
    UserLockError,
    WouldDeadlock,
)
from ._events import Event, EventKind
from ._handlers.markers import locking, read_only
from ._leases.lease import Lease
from ._libraries import hook_libraries as _hook_libraries
from ._mode import Mode
from ._once import Once
from ._outage import Decision, Outage
from ._stores import Quorum
from ._user import User, UserLike

# From a checkout's root this folder hides the installed one, which alone holds `integrations`.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "AnswerLost",
    "Decision",
    "Event",
    "EventKind",
    "KeyReused",
    "Lease",
    "LockBusy",
    "LockLost",
    "LockTimeout",
    "LockUnavailable",
    "LockUsageError",
    "Mode",
    "Once",
    "Outage",
    "QueueFull",
    "Quorum",
    "User",
    "UserLike",
    "UserLock",
    "UserLockError",
    "WouldDeadlock",
    "locking",
    "read_only",
]

_hook_libraries()
