"""`UserLock`, from which every hold and guard is made."""

import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from math import inf
from operator import itemgetter
from typing import Any, Self, TypeVar, Unpack, overload

from redis import Redis, RedisCluster

from .._acquisition.manager import LockManager
from .._acquisition.prefork import Managers
from .._acquisition.retrying import RetryWait
from .._contender import Inspection
from .._errors import LockUnavailable, LockUsageError
from .._events import Event, EventKind, Listener, check_listeners
from .._handlers.call import Call
from .._handlers.markers import Also, OnceLike, check_source, new_marker
from .._leases import freshness, keeping
from .._leases.lease import Lease
from .._leases.ownership import owned, requests_of_caller
from .._mode import Mode, ModeHook, ask, check_mode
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
from .._sql.database import BaseDatabase
from .._sql.identities import Identities
from .._sql.lookup import ReceiptStatus, status_of
from .._sql.run import NEEDS_DATABASE
from .._sql.unchecked import unchecked
from .._stores import Quorum, backend_for
from .._stores.base import StoreError
from .._user import (
    Name,
    User,
    UserLike,
    by_key,
    guest_with,
    key_of,
    keys_to_take,
    prefix_text,
    quoted,
    region_text,
    to_user,
)
from .guard import guarded, label_from
from .hold import ANONYMOUS, Hold

F = TypeVar("F", bound=Callable[..., Any])


class UserLock:
    """Runs each user's holds one at a time, across every process that shares `redis`.

    Build one for the process and share it. Building it opens no connection and starts no thread,
    and a wrong setting raises `LockUsageError`. A time is a number of seconds or a `timedelta`.

    - `redis` is a URL, a redis-py client or a `Quorum`. "memory://" locks within this process only.
    - `region` lets a bare id stand for the user `(region, id)`.
    - `identify()` gives the user for a `guard` that has no `user=`.
    - `prefix` is the start of every Redis key.
    - `lease` is how long a dead holder blocks its user. A living holder's lease is renewed.
    - `wait` is how long a request waits for a busy user. It must be below `max_hold`, and 0 tries
      once.
    - `max_hold` is when a handler that hangs loses its lock. None lifts that limit.
    - `max_waiters` is how many requests may wait for one user, across all processes.
    - `on_unavailable` is the `Decision` for when Redis is down, or a function from an `Outage` to
      one.
    - `redis_timeout` limits each round trip and each attempt to connect.
    - `retry_wait` is a tenacity wait strategy that paces re-checks, and retries after errors.
    - `replicas` is how many replicas must confirm each grant and renewal.
    - `grace` is how long a primary that has restarted or been promoted grants no new lock, so that
      holders can reclaim theirs. It defaults to `redis_timeout` + 1, or 2 if that is more. 0 turns
      it off.
    - `on_event` is a function that is called with each `Event`, or a list of such functions.
    - `database` turns on checked commits, which refuse a commit that would lose an update. It is
      the `Database` of `userlock.integrations.sqlalchemy`, `.peewee` or `.dbapi`.
    - `mode` is a `Mode`, its name, or a function from a request's `User` and label to either.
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
        grace: Seconds | None = None,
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
        self._labelled = lru_cache(maxsize=1024)(partial(_labelled, self._defaults))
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
                "database must be an integration's Database, such as "
                "userlock.integrations.sqlalchemy.Database(engine), "
                f"not {type(database).__name__}"
            )
        self._database = database
        timeout = check_seconds("redis_timeout", redis_timeout)
        self._listeners = check_listeners(on_event)
        self._identify = identify
        self._region = None if region is None else region_text(region)
        self._prefix = prefix_text(prefix)
        grace = max(timeout + 1, 2) if grace is None else grace
        self._backend = backend_for(
            redis,
            timeout,
            check_count("replicas", replicas),
            check_seconds("grace", grace, may_be_zero=True),
            self._prefix,
        )
        self._namespace = f"{self._backend.address} {self._prefix!r}"
        self._managers = Managers(
            self._backend, self._namespace, timeout, retry_wait, check_mode(mode), self._listeners
        )
        self._identities = Identities()
        self._closed = False

    @property
    def database(self) -> BaseDatabase | None:
        """The `Database` whose commits are checked, or None if none was given."""
        return self._database

    def hold(
        self, user: UserLike | None, **options: Unpack[HoldOptions]
    ) -> AbstractContextManager[Lease, None]:
        """Lock one user for a `with` block, and give the block its `Lease`.

        `user` is a `User`, a `(region, id)` pair, or a bare id if the lock has a `region`. None is
        anonymous, and takes no lock. A hold inside another of the same user enters at once.

        The options `wait`, `lease`, `max_hold`, `max_waiters` and `on_unavailable` replace the
        lock's settings for this hold. `resources` locks only the named parts of the user,
        `shared=True` lets other shared holds run beside this one, and `label` names it in errors
        and events.

        Entering raises a `LockBusy` if the user stays busy, and `LockUnavailable` if Redis is down.
        The block has not run then. A wrong argument raises `LockUsageError`, and so does a nested
        hold that asks for more of its user than the outer one holds.
        """
        settings = self._options_for_caller(options)
        if user is None:
            return Hold(self._manager, self._database, {}, settings, itemgetter(ANONYMOUS))
        user = to_user(user, self._region)
        key = key_of(self._prefix, user)
        return Hold(self._manager, self._database, {key: user}, settings, itemgetter(key))

    def hold_all(
        self, *users: UserLike, **options: Unpack[HoldOptions]
    ) -> AbstractContextManager[tuple[Lease, ...], None]:
        """Lock several users for a `with` block, all of them or none, without deadlock.

        The block gets a tuple with a `Lease` for each argument. It takes 1 to 100 users, who share
        one `wait`. Its options and errors are those of `hold`.
        """
        if not users:
            raise LockUsageError("hold_all needs at least one user")
        distinct = by_key(users, self._prefix, self._region)
        keys = [self.key(user) for user in users]
        return Hold(
            self._manager,
            self._database,
            distinct,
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
        on_refusal: Callable[..., object] | None = None,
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
        on_refusal: Callable[..., object] | None = None,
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
        on_refusal: Callable[..., object] | None = None,
        **options: Unpack[HoldOptions],
    ) -> Any:
        """Decorate a handler, so that each call runs under its user's lock.

        `user` names one of the handler's parameters, or is a function that is called with the
        handler's arguments. Without it, the lock's `identify` is asked. `also` gives a list of
        further users in the same way. `once` gives a key in the same way, or is a `Once`, and makes
        a repeat of the call get the first one's result. The other options are those of `hold`.

        If the call's own lock is refused, `on_refusal(error, *args, **kwargs)` gives its result in
        place of the `LockBusy` or `LockUnavailable`, unless the call is inside another hold.

        A generator keeps the lock until it is finished or closed. A call raises what `hold` does,
        and with `once` also `AnswerLost` or `KeyReused`. An async handler raises `LockUsageError`.
        """
        check_source("user", user)
        if on_refusal is not None:
            check_callable("on_refusal", on_refusal)
        if user is None and (identify := self._identify) is not None:
            user = lambda *_, **__: identify()  # noqa: E731
        own = new_marker(also, once, options)
        decorate = partial(guarded, locks=self, user=user, own=own, on_refusal=on_refusal)
        return decorate if handler is None else decorate(handler)

    def current(self) -> Lease | None:
        """Return the innermost open lease of this thread or greenlet, or None if it has none."""
        leases = owned(self._namespace)
        return leases[-1] if leases else None

    def require(self, user: UserLike) -> Lease:
        """Return the caller's lease on `user`, for code that must only run under that lock.

        It raises `LockUsageError` if the caller does not hold `user`, and `LockLost` if the lease
        is lost. With `database=`, a lost lease passes until one of its commits has been refused.
        """
        wanted, plain_key = to_user(user, self._region), self._keys_of(user)[0]
        for lease in reversed(owned(self._namespace)):
            if lease._acquisition and lease._acquisition.request.key == plain_key:
                lease._check_may_go_on()
                return lease
        key = self.key(wanted)
        raise LockUsageError(
            f"the caller does not hold {key!r}; wrap it in hold() or guard", user=wanted, key=key
        )

    def lock_request(self, user: UserLike) -> None:
        """Name the user of the request that an adapter is serving, and take that user's lock.

        Call it where the request is authenticated, if that is inside the view. The lock is taken
        with the route's markers, rules and `once`, and is kept to the end of the request. If the
        request is refused or is a repeat, the rest of the view does not run. On a read-only route,
        or if the user is held already, it does nothing. Outside such a request it raises
        `LockUsageError`.
        """
        plain_key = self._keys_of(user)[0]
        request = next(reversed([each for each in requests_of_caller() if each.on_user]), None)
        if request is None or request.on_user is None:
            raise LockUsageError(
                "lock_request() works only in a request that the Flask, Django or WSGI adapter is "
                "serving; elsewhere, use hold() or guard"
            )
        request.before_write()  # if an earlier call has stopped the view, this one does too
        if request.watch is not None and request.watch.is_asking:
            return  # it is too late for a lock, as the request has written
        if plain_key not in [
            each._all()[0].request.key for each in request.leases if each._is_open
        ]:
            request.on_user(self, user)

    def receipt(
        self, user: UserLike, key: object, label: str | tuple[str, str] | None = None
    ) -> ReceiptStatus | None:
        """Look up what has become of a user's idempotency key. None means that it is unused.

        Without `label`, it is a key from the `Idempotency-Key` header. Otherwise `label` is that of
        the handler, or for a pipeline's handler that has no `label=`, a pair of its name and its
        command class's name. It raises `LockUsageError` if the lock has no `database`.
        """
        if self._database is None:
            raise LockUsageError(NEEDS_DATABASE)
        labels = () if label is None else label if isinstance(label, tuple) else (label,)
        if False in [isinstance(each, str) for each in labels]:
            raise LockUsageError(f"label must be a str or a pair of them, not {quoted(label)}")
        return status_of(self._database, to_user(user, self._region), self.key(user), key, labels)

    def unchecked(self) -> AbstractContextManager[None]:
        """A transaction that begins inside this `with` block commits without a check.

        It is for recording a refund or an audit line after a commit has been refused.
        """
        return unchecked()

    def guest(self, cookie: str) -> User:
        """Return the user for a visitor who is known only by the text `cookie`.

        No real user has the same key, and the key shows only a digest of the text. Anything but a
        `str` raises `LockUsageError`.
        """
        if not isinstance(cookie, str):
            raise LockUsageError(f"a guest's cookie must be a str, not {type(cookie).__name__}")
        return guest_with(cookie, self._region)

    def key(self, user: UserLike) -> str:
        """Return the Redis key of a user's lock. What is no user raises `LockUsageError`."""
        return key_of(self._prefix, to_user(user, self._region))

    def inspect(self, user: UserLike) -> Inspection:
        """Ask Redis who holds `user` now (`.holders`), and who waits (`.waiters`).

        It raises `LockUnavailable` if Redis is down.
        """
        key = self.key(user)
        try:
            (manager := self._manager()).refuse_if_closed()
            # Another spelling's key shows something of its own only if a stranger has that key.
            found = [manager.inspect(each) for each in self._keys_of(user)]
            return next((each for each in found if each.holders), found[0])
        except StoreError as failure:
            raise LockUnavailable(
                f"could not inspect {key!r}: {failure}", user=to_user(user, self._region), key=key
            ) from failure.__cause__

    def close(self, timeout: Seconds | None = None) -> None:
        """Shut down: let the running holds finish, then end the background work for good.

        Waiting and later requests get `LockUsageError` at once. Running holds are renewed and may
        re-enter for at most `timeout`, which by default is one `lease`. The caller's own holds are
        not waited for. A hold that ends later still tries to release its lock.
        """
        seconds = self._defaults.lease if timeout is None else timeout
        patience = check_seconds("timeout", seconds, may_be_zero=True)
        self._closed = True
        own = {each for lease in owned(self._namespace) for each in lease._all()}
        for kept in keeping.kept_for_caller(bool):
            own |= {kept, *kept.other_spellings}
        self._managers.get().close(patience, own)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<UserLock {self._prefix!r} on {self._backend.description}>"

    def _manager(self) -> LockManager:
        manager = self._managers.get()
        if self._closed:  # a forked child has a new manager
            manager.closed = True
        return manager

    def _keys_of(self, user: UserLike) -> list[str]:
        """The keys that a hold of `user` takes. Its queue is under the first."""
        return keys_to_take(self.key(user), to_user(user, self._region))

    def _hold_for(
        self, call: Call, user: Callable[[], object] | str, within: float = inf
    ) -> Hold[dict[str, Lease]] | None:
        """The hold of a guard or an adapter, or None for a read-only handler."""
        rule = call.rule
        if rule._read_only:
            self._emit(Event(EventKind.READ_ONLY, label=rule._label))
            if not owned():
                freshness.note_unlocked(is_refused=False)
            return None
        users = by_key(call.users(user), self._prefix, self._region)
        options = self._defaults._replace(**rule._options, within=within)
        hold = Hold(self._manager, self._database, users, options, dict)
        hold.arguments = [*call.args, *call.kwargs.values()]
        return hold

    def _is_enforced_in(self, label: str, user: User, source: Hashable) -> bool:
        """Whether a hold of this user would have its commits to that database refused."""
        database, mode = self._database, self._manager().mode
        if database is None or database.source_of(database.locate(user)) != source:
            return False
        return (mode if isinstance(mode, Mode) else ask(mode, user, label)) is Mode.ENFORCE

    def _emit(self, event: Event) -> None:
        if self._listeners:
            self._managers.get().reporter.emit(event)

    def _options_for_caller(self, given: HoldOptions) -> Options:
        options = self._labelled(sys._getframe(2).f_code.co_qualname)
        return options._replace(**check_options(given)) if given else options


def _labelled(options: Options, qualified_name: str) -> Options:
    return options._replace(label=label_from(qualified_name))
