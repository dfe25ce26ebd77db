"""For your own tests: a held lock, an outage or a lost lease on demand, without sleeping."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import NoReturn, ParamSpec, Self, TypeVar, Unpack

import redis

from ._errors import LockUsageError
from ._hold import TAKEN
from ._lease import Lease
from ._local import table
from ._lock import UserLock
from ._options import HoldOptions
from ._outage import Decision
from ._scope import Scope
from ._stores.base import Contender, Request, StoreDown
from ._user import UserLike

__all__ = ["assert_runs_in_turn", "held_by_other", "lose", "outage", "wait_until_queued"]

P = ParamSpec("P")
R = TypeVar("R")

_PATIENCE = 5.0
_PACE = 0.0005


@contextmanager
def held_by_other(
    locks: UserLock, user: UserLike, **options: Unpack[HoldOptions]
) -> Iterator[Lease]:
    """Another request holds `user` during the block. Release its lease to let go sooner."""
    locks.key(user)  # None would pass as anonymous
    settings: HoldOptions = {
        "label": "held_by_other",
        "wait": 0,
        "max_hold": None,
        "on_unavailable": Decision.FAIL_CLOSED,
        **options,
    }
    # In an empty context, so that the test is a stranger to it.
    lease = Context().run(locks.hold(user, **settings).__enter__)
    try:
        yield lease
    finally:
        lease.release()


@contextmanager
def outage(locks: UserLock) -> Iterator[None]:
    """During the block, `locks` can't reach its store. Other `UserLock`s still can."""
    engine = locks._engine()
    store = engine.store
    engine.swap_store(_Unreachable(store.close))
    try:
        yield
    finally:
        engine.swap_store(store)


def lose(locks: UserLock, user: UserLike) -> None:
    """Take the lock away from whoever holds `user`. Leases in this process read `lost` at once."""
    engine, key = locks._engine(), locks.key(user)
    running = table.get().running((engine.address, key))
    holders = [] if isinstance(engine.store, _Unreachable) else locks.inspect(user).holders
    if not running and all(holder.foreign for holder in holders):
        raise LockUsageError(f"no request holds {key!r}, so there is nothing to lose", key=key)
    for hold in running:
        hold.lose(TAKEN)
        hold.report_loss()
    for holder in holders:
        engine.store.evict(key, holder.id)


def wait_until_queued(
    locks: UserLock, user: UserLike, n: int = 1, *, timeout: float = _PATIENCE
) -> None:
    """Return once `n` or more requests wait for `user`, or raise `AssertionError`."""
    __tracebackhide__ = True
    _wait_for_queue(locks, user, n, timeout, calls=[])


def assert_runs_in_turn(
    locks: UserLock, user: UserLike, handler: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> list[R]:
    """Call `handler` twice at once, assert that the calls take turns, and return their results.

    Both must queue for `user`, asking for what the other can't have at the same time.
    """
    __tracebackhide__ = True
    with ThreadPoolExecutor(2) as pool, held_by_other(locks, user):
        calls: list[Future[R]] = []
        for count in (1, 2):
            calls.append(pool.submit(copy_context().run, lambda: handler(*args, **kwargs)))
            waiters = _wait_for_queue(locks, user, count, _PATIENCE, calls)
        first, second = (Scope(waiter.resources, waiter.shared) for waiter in waiters[-2:])
        if not first.conflicts_with(second):
            raise AssertionError(f"the calls ask for {first} and {second}, which run side by side")
    return [call.result() for call in calls]


def _wait_for_queue(
    locks: UserLock, user: UserLike, n: int, timeout: float, calls: Sequence[Future[R]]
) -> list[Contender]:
    __tracebackhide__ = True
    key, deadline = locks.key(user), time.monotonic() + timeout
    while len(waiters := locks.inspect(user).waiters) < n:
        for call in calls:
            if call.done():
                call.result()
                raise AssertionError(f"the handler ran while another request held {key!r}")
        if time.monotonic() > deadline:
            raise AssertionError(
                f"{len(waiters)} of {n} requests wait for {key!r} after {timeout} s"
            )
        time.sleep(_PACE)
    return waiters


class _Unreachable:
    def __init__(self, close: Callable[[], None]) -> None:
        self.close = close

    def acquire(self, *_: object, **__: object) -> NoReturn:
        cause = redis.ConnectionError("userlock.testing.outage() has cut the connection")
        raise StoreDown(f"the store is unavailable: {cause}") from cause

    inspect = evict = primaries = acquire

    def claim(self, request: Request) -> None:
        """It makes no offers."""

    def renew(self, leases: Sequence[object]) -> list[bool | None]:
        return [None] * len(leases)

    def release(self, requests: Sequence[Request]) -> list[bool | None]:
        return [None] * len(requests)

    def twin(self) -> Self:
        return type(self)(close=lambda: None)
