"""Contract: the life of a lease."""

import gc
import logging
import threading
import time
import weakref
from contextlib import ExitStack

import pytest

from tests.support import KEY, OTHER, PAST_A_LEASE, SHORT_LEASE, USER, is_free, throughout, until
from tests.support.actors import Holder, Task, visit
from tests.support.threads import background_threads
from userlock import LockLost, LockTimeout, LockUsageError, User
from userlock._runtime import worker


def state_of(lease):
    return lease.locked, lease.degraded, lease.lost


def test_a_lease_from_entry_to_exit(locks, caplog):
    caplog.set_level(logging.DEBUG, "userlock")
    with locks.hold(USER) as lease:
        assert state_of(lease) == (True, False, False)
        assert (lease.user, repr(lease)) == (User(*USER), f"<Lease '{KEY}' locked>")
        lease.check()
    assert state_of(lease) == (False, False, False)
    assert is_free(locks)
    assert caplog.records == []


def test_an_anonymous_lease(locks):
    with locks.hold(None) as lease:
        assert state_of(lease) == (False, False, False)
        assert (lease.user, lease.fence, lease.waited) == (None, None, 0)
        assert locks.current() is lease
        lease.check()
        lease.release()


def test_the_handlers_exception_passes_unchanged(locks):
    error = ConnectionError("the handler's own")
    with pytest.raises(ConnectionError) as caught, locks.hold(USER, on_unavailable="fail_open"):
        raise error
    assert caught.value is error
    assert is_free(locks)


def test_an_early_release_frees_the_user_and_never_the_next_holder(locks):
    with locks.hold(USER) as lease:
        lease.release()
        assert state_of(lease) == (False, False, False)
        following = Holder(locks, wait=0).entered()
        lease.release()
    assert len(locks.inspect(USER).holders) == 1
    following.leave()
    assert not following.lease.lost


def test_a_lease_can_be_released_from_another_thread(locks):
    with locks.hold(USER) as lease:
        Task(lease.release).result()
        assert locks.current() is None
        assert is_free(locks)


@pytest.mark.needs_fences
def test_fences_grow_and_count_microseconds(locks):
    fences = [visit(locks).fence for _ in range(50)]
    assert fences == sorted(set(fences))
    assert fences[0] / 1e6 == pytest.approx(time.time(), abs=60)


def test_a_handler_slower_than_its_lease_keeps_the_lock(locks):
    with locks.hold(USER, lease=SHORT_LEASE) as lease:
        with pytest.raises(LockTimeout):
            Task(visit, locks, wait=2 * SHORT_LEASE).result()
        assert lease.locked
    assert not lease.lost


def test_a_waiter_enters_with_a_full_lease(locks):
    with Holder(locks):
        waiter = Holder(locks, lease=SHORT_LEASE, max_hold=SHORT_LEASE)
        throughout(PAST_A_LEASE, lambda: waiter.lease is None)
    with waiter:
        assert waiter.lease.locked


@pytest.mark.parametrize("lease_seconds", [SHORT_LEASE, 15], ids=["renewed", "classic"])
def test_a_hung_handler_loses_its_lock_at_max_hold(locks, caplog, lease_seconds):
    unstuck = threading.Event()

    def call_the_payment_gateway():
        unstuck.wait(60)

    def hang():
        with locks.hold(USER, lease=lease_seconds, max_hold=PAST_A_LEASE) as lease:
            call_the_payment_gateway()
            with pytest.raises(LockLost, match="max_hold"):
                lease.check()
        return lease

    started = time.monotonic()
    hung = Task(hang)
    until(lambda: locks.inspect(USER).holders)
    with locks.hold(USER) as following:
        assert time.monotonic() - started >= PAST_A_LEASE - 0.01
        until(lambda: caplog.records)
        unstuck.set()
        assert state_of(hung.result()) == (False, False, True)
    assert not following.lost
    (record,) = caplog.records
    assert record.levelname == "ERROR"
    assert KEY in record.getMessage()
    assert "in call_the_payment_gateway" in record.getMessage()


def test_a_slow_log_handler_costs_no_other_lease(locks, monkeypatch):
    stuck, unstuck = [], []

    def block(record):
        stuck.append(record)
        until(lambda: unstuck)
        return False

    monkeypatch.setattr(logging.getLogger("userlock"), "filters", [block])
    with Holder(locks, OTHER, max_hold=0.05), locks.hold(USER, lease=SHORT_LEASE) as lease:
        until(lambda: stuck)
        try:
            throughout(2 * SHORT_LEASE, lambda: lease.locked)
        finally:
            unstuck.append(True)


def test_a_hold_is_entered_once(locks):
    block = locks.hold(USER)
    with block as lease:
        with pytest.raises(LockUsageError, match="entered before"), block:
            pass
        assert lease.locked


def test_entering_by_hand_holds_until_the_release(locks):
    lease = locks.hold(USER).__enter__()
    gc.collect()
    assert lease.locked
    lease.release()
    with ExitStack() as stack:
        lease = stack.enter_context(locks.hold(USER))
        gc.collect()
        assert lease.locked
    assert is_free(locks)


def test_close_leaves_the_callers_own_hold_its_lock(locks, url, connect):
    closing = connect(url)
    with closing.hold(USER) as lease:
        closing.close(timeout=0)
        assert background_threads() == 0
        assert lease.locked
        assert not is_free(locks)
    assert is_free(locks)


def test_after_closes_timeout_nothing_is_renewed(locks):
    with locks.hold(USER, lease=0.2) as lease:
        locks.close(timeout=0)
        until(lambda: lease.lost)


def test_idle_threads_end_and_come_back(locks, monkeypatch):
    monkeypatch.setattr(worker, "LINGER", 0)
    monkeypatch.setattr(worker, "LONGEST_SLEEP", 0.01)
    visit(locks)
    until(lambda: background_threads() == 0)
    with locks.hold(USER, lease=SHORT_LEASE) as lease:
        throughout(PAST_A_LEASE, lambda: lease.locked)


def test_nothing_of_a_finished_hold_is_kept(locks):
    class Policy:
        def __call__(self, outage):
            raise AssertionError

    policy = Policy()
    reference = weakref.ref(policy)
    visit(locks, on_unavailable=policy)
    del policy
    until(lambda: gc.collect() is not None and reference() is None)
