"""Nothing runs unlocked in silence: judges the writes of a request that took no lock."""

from collections.abc import Callable, Hashable

from .._errors import LockUsageError
from .._events import Event, EventKind
from .._log import log_sparingly
from .._user import User

_CURE = "call locks.lock_request(user) where the request is authenticated"


class UnlockedWrites:
    """`find_user` gives the user whom the request has by now, or None if it has none.

    It is not given for a read-only request. `must_refuse` says whether that user's writes to a
    database are checked and enforced.
    """

    def __init__(
        self,
        label: str,
        emit: Callable[[Event], None],
        find_user: Callable[[], User | None] | None = None,
        is_login: Callable[[], bool] = bool,
        must_refuse: Callable[[User, Hashable], bool] = lambda *_: False,
    ) -> None:
        self._label = label
        self._emit = emit
        self._find_user = find_user
        self._is_login = is_login
        self._must_refuse = must_refuse
        self._user: User | None = None
        self._is_prepared = False
        self._complaint = ""
        self.is_asking = self.is_guest = False

    def prepare(self) -> None:
        if self._find_user is not None and self._user is None and not self.is_asking:
            try:
                self.is_asking = True  # `user` may write too, as when it notes a token's use
                self._user = None if self._is_login() else self._find_user()
            finally:
                self.is_asking = False
        self._is_prepared = True

    def before_commit(self, source: Hashable) -> None:
        if self.is_asking or self._is_login():
            return
        if not self._is_prepared:
            self.prepare()
        self._is_prepared = False
        if self._find_user is None:
            self._complaint = "it is marked as read-only"
        elif self._user is None and self.is_guest:
            return
        elif self._user is None:
            self._complaint = "it has credentials, but nothing named its user; " + _CURE
        else:
            self._complaint = "its user became known only inside the view; " + _CURE
            if self._must_refuse(self._user, source):
                message = f"{self._label!r} may not write without its lock: {self._complaint}"
                self._complaint = ""
                raise LockUsageError(message, user=self._user, label=self._label)

    def report(self) -> None:
        complaint, self._complaint = self._complaint, ""
        if complaint and not self._is_login():
            # The label is part of the message, so that each route has a minute of its own.
            label = repr(self._label).replace("%", "%%")
            log_sparingly(f"{label} wrote without a lock: %s", complaint)
            self._emit(Event(EventKind.UNLOCKED_WRITE, self._user, self._label))
