"""`close()` turns new work away at once, and lets the running holds finish."""

import signal

import pytest

from tests.support import (
    OTHER,
    PAST_A_LEASE,
    PATCHED,
    SHORT_LEASE,
    USER,
    is_free,
    throughout,
    until,
    until_queued,
)
from tests.support.actors import Holder, Task, visit
from tests.support.threads import background_threads
from userlock import LockUsageError, UserLock


@pytest.fixture
def closing(url, connect):
    return connect(url, lease=600, max_hold=None, wait=100)


def until_closed(locks):
    def is_closed():
        try:
            visit(locks, None)
        except LockUsageError:
            return True

    until(is_closed)


def test_a_running_hold_is_renewed_and_released_while_new_work_is_refused(closing, locks):
    with Holder(closing, lease=SHORT_LEASE) as holder:
        waiter = Task(visit, closing)
        until_queued(locks)
        closer = Task(closing.close)
        with pytest.raises(LockUsageError, match="closed"):
            waiter.result()
        with pytest.raises(LockUsageError, match="closed"):
            visit(closing, OTHER)
        throughout(PAST_A_LEASE, lambda: holder.lease.locked and not closer.done)
    closer.result()
    assert (holder.lease.lost, is_free(locks)) == (False, True)


def test_a_running_hold_may_reenter(closing):
    with closing.hold(USER):
        closer = Task(closing.close)
        Task(until_closed, closing).result()
        with closing.hold(USER) as inner:
            assert inner.locked and not closer.done
    closer.result()
    assert background_threads() == 0


def test_close_returns_only_once_a_waiter_has_left_the_queue(closing, locks):
    with Holder(locks):
        waiter = Task(visit, closing)
        until_queued(closing)
        closing.close()
        assert not locks.inspect(USER).waiters
        with pytest.raises(LockUsageError):
            waiter.result()


@pytest.mark.parametrize("given", [{"timeout": 0.05}, {}], ids=["timeout", "one lease"])
def test_a_hold_that_outlasts_the_timeout_still_releases(url, connect, locks, given):
    closing = connect(url, lease=600 if given else 0.05)
    with Holder(closing, lease=600):
        Task(closing.close, **given).result()
        assert not is_free(locks)
    assert is_free(locks)


def test_a_second_close_does_not_wait_again(closing):
    with Holder(closing):
        closing.close(timeout=0)
        Task(closing.close).result()


def test_it_does_not_wait_for_the_holds_of_another_userlock(closing, locks):
    with Holder(locks):
        Task(closing.close).result()


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_it_waits_for_a_hold_that_took_no_lock(locks, url, mode):
    closing = UserLock(url, mode=mode, lease=600)
    with Holder(locks), Holder(closing):
        closer = Task(closing.close)
        throughout(0.05, lambda: not closer.done)
    closer.result()


@pytest.fixture
def on_signal():
    def handle(handler):
        signal.signal(signal.SIGUSR2, lambda *_: handler())

    yield handle
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)


@pytest.mark.skipif(PATCHED, reason="under gevent the handler runs in another greenlet")
def test_a_signal_handler_does_not_wait_for_the_waiter_that_it_interrupted(
    url, locks, connect, on_signal
):
    closing = connect(url, lease=600, retry_wait=lambda _: signal.raise_signal(signal.SIGUSR2) or 0)
    on_signal(closing.close)
    with Holder(locks), pytest.raises(LockUsageError, match="closed"):
        visit(closing)


@pytest.mark.skipif(not PATCHED, reason="it needs gevent's hub")
def test_a_close_in_the_hub_leaves_the_waiting_to_a_thread(closing):
    import gevent

    with Holder(closing, lease=SHORT_LEASE) as holder:
        gevent.get_hub().loop.run_callback(closing.close)
        until_closed(closing)
        throughout(PAST_A_LEASE, lambda: holder.lease.locked)
    until(lambda: background_threads() == 0)


def test_the_callers_own_hold_is_still_renewed(closing):
    with closing.hold(USER, lease=SHORT_LEASE) as lease:
        closing.close(timeout=100)
        throughout(2 * SHORT_LEASE, lambda: lease.locked)
