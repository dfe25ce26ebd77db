"""From a handler's rule and one call's arguments, to the users and options of its block."""

from collections.abc import Callable, Mapping, Sequence
from math import inf

from .._acquisition.manager import LockManager
from .._database.base import BaseDatabase
from .._errors import LockUsageError
from .._events import Event, EventKind
from .._options import Options
from .._user import Guest, User, key_of, to_user
from .block import Block
from .lease import Lease
from .markers import listed_users
from .rule import Rule

MAX_USERS = 100


class Planner:
    """`guard` and every adapter plan their blocks here. It has one `UserLock`'s settings."""

    def __init__(
        self,
        manager: Callable[[], LockManager],
        database: BaseDatabase | None,
        emit: Callable[[Event], None],
        defaults: Options,
        prefix: str,
        region: str | None,
    ) -> None:
        self._manager = manager
        self.database = database
        self.modules_by_label: dict[str, str] = {}  # of the guards that have once=
        self._emit = emit
        self._defaults = defaults
        self._prefix = prefix
        self._region = region

    def plan(
        self,
        rule: Rule,
        user: Callable[[], object] | str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        within: float = inf,
    ) -> Block[Mapping[str, Lease]] | None:
        """None for a read-only handler. `within` can shorten the wait."""
        if rule._read_only:
            self._emit(Event(EventKind.READ_ONLY, label=rule._options["label"]))
            return None
        is_named = isinstance(user, str)
        users = [
            rule._as_user(rule._argument(user, args, kwargs)) if isinstance(user, str) else user()
        ]
        is_anonymous = users[0] is None and not is_named
        # Nobody has vouched for a guest, who must not be able to hold up other users.
        if not (is_anonymous or isinstance(users[0], Guest)) or rule._asks_also_if_anonymous:
            for also in rule._also:
                if isinstance(also, str):
                    users += map(rule._as_user, listed_users(rule._argument(also, args, kwargs)))
                else:
                    users += listed_users(also(*args, **kwargs))
        if len(users) > 1 and isinstance(users[0], Guest):
            raise LockUsageError("a guest's request can't lock other users through also=")
        options = self._defaults.updated(rule._options)
        if within < options.wait:
            options = options._replace(wait=max(within, 0))
        by_key = {} if is_anonymous and len(users) == 1 else self.by_key(users)
        return Block(self._manager, self.database, by_key, options, dict)

    def by_key(self, given: Sequence[object]) -> dict[str, User]:
        users = [to_user(user, self._region) for user in given]
        by_key = {key_of(self._prefix, user): user for user in users}
        if len(by_key) > MAX_USERS:
            raise LockUsageError(f"one hold takes at most {MAX_USERS} users, not {len(by_key)}")
        return by_key
