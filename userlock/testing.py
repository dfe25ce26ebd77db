"""For your own tests: a held lock, an outage or a lost lease on demand, without sleeping."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import NoReturn, ParamSpec, Self, TypeVar, Unpack

import redis

from ._errors import LockUsageError
from ._events import Event, EventKind
from ._hold import TAKEN
from ._lease import Lease
from ._lock import UserLock
from ._options import HoldOptions
from ._outage import Decision
from ._runtime.bell import bell_for_caller
from ._stores.base import Request, Store, StoreDown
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
    engine.swap_store(_Unreachable(store))
    try:
        yield
    finally:
        engine.swap_store(store)
        engine.catch_up()


def lose(locks: UserLock, user: UserLike) -> None:
    """Take the lock away from whoever holds `user`. Leases in this process read `lost` at once."""
    engine, key = locks._engine(), locks.key(user)
    running = [hold for hold in engine.table.running((engine.address, key)) if not hold.loss()]
    store = engine.store.real if isinstance(engine.store, _Unreachable) else engine.store
    holders = store.inspect(key).holders
    if not running and all(holder.foreign for holder in holders):
        raise LockUsageError(f"no request holds {key!r}, so there is nothing to lose", key=key)
    for hold in running:
        hold.lose(TAKEN)
        hold.report_loss()
    for holder in holders:
        store.evict(key, holder.id)


def wait_until_queued(
    locks: UserLock, user: UserLike, n: int = 1, *, timeout: float = _PATIENCE
) -> None:
    """Return once `n` or more requests wait for `user`, or raise `AssertionError`."""
    __tracebackhide__ = True
    failure = f"fewer than {n} requests wait for {locks.key(user)!r} after {timeout} s"
    _wait_for(lambda: len(locks.inspect(user).waiters) >= n, timeout, failure)


def assert_runs_in_turn(
    locks: UserLock, user: UserLike, handler: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> list[R]:
    """Call `handler` twice at once, assert that the calls take turns, and return their results.

    The second must queue behind the first, and neither may lose its lock.
    """
    __tracebackhide__ = True
    engine, key = locks._engine(), locks.key(user)
    calls: list[Future[R]] = []
    earlier = set(engine.waiting)

    def queued() -> list[Request]:
        for call in calls:
            if call.done():
                call.result()
                raise AssertionError(f"the handler ran while another request held {key!r}")
        new = [each for token, each in engine.waiting.copy().items() if token not in earlier]
        places = sum(len(engine.store.inspect(k).waiters) for k in {each.key for each in new})
        return new if min(len(new), places) >= len(calls) else []

    with _events_of(locks) as events, ThreadPoolExecutor(2) as pool, held_by_other(locks, user):
        for _ in range(2):
            calls.append(pool.submit(copy_context().run, lambda: handler(*args, **kwargs)))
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


@contextmanager
def _events_of(locks: UserLock) -> Iterator[list[Event]]:
    reporter, events = locks._engine().reporter, list[Event]()
    listeners = reporter.listeners
    reporter.listeners = (*listeners, events.append)
    try:
        yield events
    finally:
        reporter.listeners = listeners


def _wait_for(condition: Callable[[], R], timeout: float, failure: str) -> R:
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(failure)
        bell_for_caller().wait(_PACE)  # lets greenlets run, also without the patch
    return value


class _Unreachable:
    def __init__(self, real: Store, *, is_twin: bool = False) -> None:
        self.real: Store = real.real if isinstance(real, _Unreachable) else real
        self._is_twin = is_twin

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
        return type(self)(self.real, is_twin=True)

    def close(self) -> None:
        if not self._is_twin:
            self.real.close()
