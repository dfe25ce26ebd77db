"""For your own tests: a held lock, an outage, a lost lease or a rival's commit on demand."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import Any, NoReturn, ParamSpec, TypeVar, Unpack

import redis

from ._acquisition.acquisition import Loss
from ._api.lock import UserLock
from ._errors import LockUsageError
from ._events import Event, EventKind
from ._leases.lease import Lease
from ._mode import Mode
from ._options import HoldOptions
from ._outage import Decision
from ._runtime.clock import now
from ._runtime.parker import parker_for_caller
from ._sql.connection import connections_of_caller
from ._sql.versions import Versions
from ._stores.base import Failed, Request, Store, StoreDown
from ._stores.waiters import wake_all
from ._user import UserLike, to_user

__all__ = [
    "assert_runs_in_turn",
    "held_by_other",
    "lose",
    "outage",
    "rival_commit",
    "wait_until_queued",
]

P = ParamSpec("P")
R = TypeVar("R")

_PATIENCE = 5.0
_PACE = 0.0005


@contextmanager
def held_by_other(
    locks: UserLock, user: UserLike, **options: Unpack[HoldOptions]
) -> Iterator[Lease]:
    """Have another request hold `user` during the `with` block, whatever the lock's mode.

    It gives that request's `Lease`, which the test may release sooner. The options are those of
    `UserLock.hold`. It raises `LockTimeout` if the user is held already.
    """
    locks.key(user)  # None would pass as anonymous
    settings: HoldOptions = {
        "label": "held_by_other",
        "wait": 0,
        "max_hold": None,
        "on_unavailable": Decision.FAIL_CLOSED,
        **options,
    }
    # In an empty context, so that the test is a stranger to it.
    hold: Any = locks.hold(user, **settings)
    hold._mode = Mode.ENFORCE  # whatever the lock's own
    lease: Lease = Context().run(hold.__enter__)
    try:
        yield lease
    finally:
        lease.release()


@contextmanager
def outage(locks: UserLock) -> Iterator[None]:
    """Cut `locks` off from Redis during the `with` block. Other `UserLock`s still reach it."""
    manager = locks._manager()
    store = manager.store
    manager.store = _Unreachable(store)
    wake_all()  # so that waiters meet the outage, and later its end, at once
    try:
        yield
    finally:
        manager.store = store
        wake_all()
        manager.releaser.flush()


def lose(locks: UserLock, user: UserLike) -> None:
    """Take the lock away from whoever holds `user`, as an eviction in Redis would.

    Leases in this process read `lost` at once. It raises `LockUsageError` if nobody holds the user.
    """
    manager, key = locks._manager(), locks._keys_of(user)[0]
    running = [each for each in manager.table.running((manager.address, key)) if not each.loss()]
    store = manager.store.real if isinstance(manager.store, _Unreachable) else manager.store
    holders = store.inspect(key).holders
    if not running and all(holder.foreign for holder in holders):
        raise LockUsageError(f"no request holds {key!r}, so there is nothing to lose", key=key)
    for acquisition in running:
        acquisition.lose(Loss.TAKEN)
        manager.reporter.report_loss(acquisition)
    for holder in holders:
        store.evict(key, holder.id)


@contextmanager
def rival_commit(locks: UserLock, user: UserLike) -> Iterator[None]:
    """During the `with` block, act as if a rival had committed for `user` behind each hold.

    So the hold's next writing commit is refused with `LockLost`. Nothing is written to the database
    for the rival. It raises `LockUsageError` if `locks` has no `database=`, and inside Django's
    `TestCase`, which never commits.
    """
    manager, key, database = locks._manager(), locks._keys_of(user)[0], locks._database
    if database is None:
        raise LockUsageError("rival_commit needs a UserLock that has a database=")
    source = database.source_of(database.locate(to_user(user, locks._region)))
    if True in [each.is_under_test() for each in connections_of_caller(source)]:
        raise LockUsageError(
            "rival_commit can't refuse a commit inside Django's TestCase, which never commits; "
            "use TransactionTestCase, or pytest.mark.django_db(transaction=True)"
        )
    versions_for = database._versions_for

    def outdate(versions: Versions) -> Versions:
        versions.is_outdated |= versions.acquisition.request.key == key
        return versions

    for acquisition in manager.table.running((manager.address, key)):
        for versions in acquisition.versions.values():
            outdate(versions)
    vars(database)["_versions_for"] = lambda *about: outdate(versions_for(*about))
    try:
        yield
    finally:
        vars(database)["_versions_for"] = versions_for


def wait_until_queued(
    locks: UserLock, user: UserLike, n: int = 1, *, timeout: float = _PATIENCE
) -> None:
    """Return once `n` or more requests wait for `user`.

    It raises `AssertionError` if that takes more than `timeout` seconds.
    """
    __tracebackhide__ = True
    failure = f"fewer than {n} requests wait for {locks.key(user)!r} after {timeout} s"
    _wait_for(lambda: len(locks.inspect(user).waiters) >= n, timeout, failure)


def assert_runs_in_turn(
    locks: UserLock, user: UserLike, handler: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> list[R]:
    """Call `handler` twice at once, assert that the calls take turns, and return their results.

    Each call runs in a thread of its own, with `args` and `kwargs`. It raises an `AssertionError`
    that says why, unless both queue for the lock of `user` and neither loses it.
    """
    __tracebackhide__ = True
    manager, key = locks._manager(), locks._keys_of(user)[0]
    calls: list[Future[R]] = []
    earlier = set(manager.waiters)

    def call_handler() -> R:
        try:
            return handler(*args, **kwargs)
        finally:
            # Django opens a connection for each thread, and would fail to drop its test database.
            if (django := sys.modules.get("django.db")) and sys.modules[
                "django.conf"
            ].settings.configured:
                django.connections.close_all()

    def queued() -> list[Request]:
        for call in calls:
            if call.done():
                raise AssertionError(_why_not_queued(call.result(), key, events))
        new = [w.request for token, w in manager.waiters.copy().items() if token not in earlier]
        places = sum(len(manager.store.inspect(k).waiters) for k in {each.key for each in new})
        return new if min(len(new), places) >= len(calls) else []

    with _events_of(locks) as events, ThreadPoolExecutor(2) as pool, held_by_other(locks, user):
        for _ in range(2):
            calls.append(pool.submit(copy_context().run, call_handler))
            requests = _wait_for(queued, _PATIENCE, f"the handler did not queue for {key!r}")
        # On another key, it waits for a user that the first call has taken on its way.
        first, second = requests[:2]
        if first.key == second.key and not first.scope.conflicts_with(second.scope):
            raise AssertionError(f"both calls ask for {first.scope}, and so run side by side")
    results = [call.result() for call in calls]
    for event in events:
        if event.kind is EventKind.LOST:
            raise AssertionError(f"a call lost its lock: {event.cause}")
    return results


def _why_not_queued(result: object, key: str, events: list[Event]) -> str:
    causes = {
        EventKind.ANONYMOUS: "it had no user (in a Django TestCase, other threads can't see yours)",
        EventKind.READ_ONLY: "it is read-only",
        EventKind.SKIPPED: "its mode is off",
        EventKind.OVERLAPPED: "its mode is observe",
        EventKind.ACQUIRED: "it took another lock",
    }
    for event in events:
        if event.kind in (EventKind.BUSY, EventKind.UNAVAILABLE):
            return f"the handler was refused, and gave {result!r}: {event.cause}"
    seen = [causes[e.kind] for e in events if e.kind in causes and e.label != "held_by_other"]
    ran = f"ran while another request held {key!r}"
    if seen:
        return f"the handler {ran}, as {seen[0]}; it gave {result!r}"
    return f"the handler gave {result!r}: it failed before the lock, or takes none and so {ran}"


@contextmanager
def _events_of(locks: UserLock) -> Iterator[list[Event]]:
    reporter, events = locks._manager().reporter, list[Event]()
    listeners = reporter.listeners
    reporter.listeners = (*listeners, events.append)
    try:
        yield events
    finally:
        reporter.listeners = listeners


def _wait_for(condition: Callable[[], R], timeout: float, failure: str) -> R:
    __tracebackhide__ = True
    deadline = now() + timeout
    while not (value := condition()):
        if now() > deadline:
            raise AssertionError(failure)
        parker_for_caller().park(_PACE)  # lets greenlets run, also without the patch
    return value


class _Unreachable:
    def __init__(self, real: Store) -> None:
        self.real: Store = real.real if isinstance(real, _Unreachable) else real
        self.longest_grant = real.longest_grant

    def acquire(self, *_: object, **__: object) -> Failed:
        cause = redis.ConnectionError("userlock.testing.outage() has cut the connection")
        error = StoreDown(f"the store is unavailable: {cause}")
        error.__cause__ = cause
        return Failed(error)

    def inspect(self, *_: object, **__: object) -> NoReturn:
        raise self.acquire().error

    evict = primaries = inspect

    def claim(self, *_: object, **__: object) -> None:
        """The waiter goes on to acquire, and meets the outage there."""

    def renew(self, renewals: Sequence[object]) -> list[bool | None]:
        return [None] * len(renewals)

    def release(self, releases: Sequence[object]) -> list[bool | None]:
        return [None] * len(releases)

    def close(self) -> None:
        self.real.close()
