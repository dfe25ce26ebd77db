"""`UserLock`, the front door."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter
from typing import Any, Self, TypeVar, Unpack, overload

from redis import Redis, RedisCluster

from .._acquisition.manager import LockManager
from .._acquisition.retrying import RetryWait
from .._contender import Inspection
from .._database.base import BaseDatabase
from .._errors import LockUnavailable, LockUsageError
from .._events import Event, Listener, check_listeners
from .._mode import Mode, ModeHook, check_mode
from .._options import (
    HoldOptions,
    Options,
    Seconds,
    check_callable,
    check_count,
    check_options,
    check_seconds,
)
from .._outage import Decision, Policy
from .._runtime.process import PerProcess
from .._stores import Quorum, backend_for
from .._stores.base import StoreError
from .._user import Name, User, UserLike, guest_with, key_of, prefix_text, region_text, to_user
from .block import ANONYMOUS, Block
from .guard import guarded, label_from
from .lease import Lease
from .markers import Also, OnceLike, check_source, new_marker
from .ownership import owned
from .planner import Planner
from .transaction import unchecked

F = TypeVar("F", bound=Callable[..., Any])


class UserLock:
    """Runs each user's blocks one at a time, across every process that shares `redis`.

    Building one opens no connection and starts no thread. docs/reference.md explains the settings.
    """

    def __init__(
        self,
        redis: "str | Redis | RedisCluster | Quorum",
        *,
        region: Name | None = None,
        identify: Callable[[], UserLike | None] | None = None,
        prefix: str = "GlobalUserLock",
        lease: Seconds = 15,
        wait: Seconds = 7,
        max_hold: Seconds | None = 120,
        max_waiters: int | str = 64,
        on_unavailable: Policy | str = Decision.FAIL_CLOSED,
        redis_timeout: Seconds = 1,
        retry_wait: RetryWait | None = None,
        replicas: int | str = 0,
        on_event: Listener | Iterable[Listener] | None = (),
        database: BaseDatabase | None = None,
        mode: Mode | str | ModeHook = Mode.ENFORCE,
    ) -> None:
        given = {
            "lease": lease,
            "wait": wait,
            "max_hold": max_hold,
            "max_waiters": max_waiters,
            "on_unavailable": on_unavailable,
        }
        self._defaults = Options(**check_options(given))
        if self._defaults.wait >= self._defaults.max_hold:
            raise LockUsageError(
                f"wait ({self._defaults.wait:g} s) must be below max_hold "
                f"({self._defaults.max_hold:g} s), or the second of two taps would outwait a slow "
                "first and run beside it"
            )
        if identify is not None:
            check_callable("identify", identify)
        if retry_wait is not None:
            check_callable("retry_wait", retry_wait)
            if isinstance(retry_wait, type):
                raise LockUsageError(
                    "retry_wait must be a strategy such as wait_fixed(0.1), not a class"
                )
        if database is not None and not isinstance(database, BaseDatabase):
            raise LockUsageError(
                "database must be a userlock.integrations.sqlalchemy.Database(engine), "
                f"not {type(database).__name__}"
            )
        self._database = database
        timeout = check_seconds("redis_timeout", redis_timeout)
        self._listeners = check_listeners(on_event)
        self._identify = identify
        self._region = None if region is None else region_text(region)
        self._prefix = prefix_text(prefix)
        self._backend = backend_for(redis, timeout, check_count("replicas", replicas))
        self._namespace = f"{self._backend.address} {self._prefix!r}"
        self._managers = PerProcess(
            partial(
                LockManager,
                self._backend,
                self._namespace,
                timeout,
                retry_wait,
                check_mode(mode),
                self._listeners,
            )
        )
        self._defaults_by_caller: dict[str, Options] = {}
        self._planner = Planner(
            self._manager, database, self._emit, self._defaults, self._prefix, self._region
        )
        self._closed = False

    @property
    def database(self) -> BaseDatabase | None:
        """What was given as `database=`."""
        return self._database

    def hold(
        self, user: UserLike | None, **options: Unpack[HoldOptions]
    ) -> AbstractContextManager[Lease, None]:
        """Lock one user for a `with` block. None is anonymous, and takes no lock."""
        settings = self._options_for_caller(options)
        if user is None:
            return Block(self._manager, self._database, {}, settings, itemgetter(ANONYMOUS))
        user = to_user(user, self._region)
        key = key_of(self._prefix, user)
        return Block(self._manager, self._database, {key: user}, settings, itemgetter(key))

    def hold_all(
        self, *users: UserLike, **options: Unpack[HoldOptions]
    ) -> AbstractContextManager[tuple[Lease, ...], None]:
        """Lock several users or none of them, without deadlock. Gives a lease for each argument."""
        if not users:
            raise LockUsageError("hold_all needs at least one user")
        keys = [self.key(user) for user in users]
        return Block(
            self._manager,
            self._database,
            self._planner.by_key(users),
            self._options_for_caller(options),
            lambda leases: tuple([leases[key] for key in keys]),
        )

    @overload
    def guard(
        self,
        handler: F,
        /,
        *,
        user: Callable[..., UserLike | None] | str | None = None,
        also: Also | None = None,
        once: OnceLike | None = None,
        **options: Unpack[HoldOptions],
    ) -> F: ...

    @overload
    def guard(
        self,
        /,
        *,
        user: Callable[..., UserLike | None] | str | None = None,
        also: Also | None = None,
        once: OnceLike | None = None,
        **options: Unpack[HoldOptions],
    ) -> Callable[[F], F]: ...

    def guard(
        self,
        handler: Callable[..., Any] | None = None,
        /,
        *,
        user: Callable[..., UserLike | None] | str | None = None,
        also: Also | None = None,
        once: OnceLike | None = None,
        **options: Unpack[HoldOptions],
    ) -> Any:
        """Decorate a handler to run under its user's lock.

        `user` is called with the handler's arguments, or names one of its parameters; without
        it, `identify` is asked. `also` gives a list of further users in the same way, and `once`
        a key, so that a repeat of the call gets the first one's result: see `Once`.
        """
        check_source("user", user)
        if user is None and (identify := self._identify) is not None:
            user = lambda *_, **__: identify()  # noqa: E731
        own = new_marker(also, once, options)
        decorate = partial(guarded, planner=self._planner, user=user, own=own)
        return decorate if handler is None else decorate(handler)

    def current(self) -> Lease | None:
        """The caller's innermost lease that is not released, or None."""
        leases = owned(self._namespace)
        return leases[-1] if leases else None

    def require(self, user: UserLike) -> Lease:
        """The caller's lease on `user`: `LockUsageError` without one, `LockLost` if it is lost.

        With `database=`, a lost lease passes until one of its commits has been refused.
        """
        wanted = to_user(user, self._region)
        for lease in reversed(owned(self._namespace)):
            if lease.user == wanted:
                lease._check_may_go_on()
                return lease
        key = self.key(wanted)
        raise LockUsageError(
            f"the caller does not hold {key!r}; wrap it in hold() or guard", user=wanted, key=key
        )

    def unchecked(self) -> AbstractContextManager[None]:
        """A transaction that begins inside this `with` block commits without a check.

        It is for recording a refund or an audit line after a commit has been refused.
        """
        return unchecked()

    def guest(self, cookie: str) -> User:
        """The user for a visitor who is known only by this text. No real user has its key."""
        if not isinstance(cookie, str):
            raise LockUsageError(f"a guest's cookie must be a str, not {type(cookie).__name__}")
        return guest_with(cookie, self._region)

    def key(self, user: UserLike) -> str:
        """The Redis key of a user's lock."""
        return key_of(self._prefix, to_user(user, self._region))

    def inspect(self, user: UserLike) -> Inspection:
        """Who holds a user now (`.holders`), and who waits (`.waiters`)."""
        key = self.key(user)
        try:
            return self._manager().store.inspect(key)
        except StoreError as failure:
            raise LockUnavailable(
                f"could not inspect {key!r}: {failure}", user=to_user(user, self._region), key=key
            ) from failure.__cause__

    def close(self) -> None:
        """End background work and connections. A block still running is no longer renewed."""
        self._closed = True
        self._managers.get().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<UserLock {self._prefix!r} on {self._backend.description}>"

    def _manager(self) -> LockManager:
        if self._closed:
            raise LockUsageError("this UserLock is closed; build a new one")
        return self._managers.get()

    def _emit(self, event: Event) -> None:
        if self._listeners:
            self._managers.get().reporter.emit(event)

    def _options_for_caller(self, given: HoldOptions) -> Options:
        name = sys._getframe(2).f_code.co_qualname
        if (options := self._defaults_by_caller.get(name)) is None:
            options = self._defaults._replace(label=label_from(name))
            self._defaults_by_caller[name] = options
        return options.updated(check_options(given)) if given else options
