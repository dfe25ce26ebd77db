"""Contract: who owns a lease, and what an owner may ask for next."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import OTHER, USER, is_free, until, until_queued, was_granted
from tests.support.actors import Holder, Task, visit
from userlock import LockLost, LockTimeout, LockUsageError, WouldDeadlock
from userlock._leases import ownership


def test_an_inner_release_ends_only_its_own_level(locks):
    assert locks.current() is None
    with locks.hold(USER) as outer:
        with locks.hold(("KR", "1024"), wait=0) as inner:
            assert locks.current() is inner
            assert inner.fence == outer.fence
            inner.release()
            assert (inner.locked, outer.locked) == (False, True)
        assert locks.current() is outer
        assert not is_free(locks)
    assert locks.current() is None


def test_an_outer_release_leaves_the_inner_block_protected(locks):
    with locks.hold(USER) as outer:
        with locks.hold(USER) as inner:
            outer.release()
            assert inner.locked
            assert not is_free(locks)
        assert is_free(locks)


def test_another_lock_on_the_same_address_is_the_same_owner(locks, url, connect):
    second, stranger = connect(url), connect(url, prefix="Other")
    with locks.hold(USER) as outer:
        assert second.current() is second.require(USER) is outer
        assert stranger.current() is None
        assert visit(second, wait=0).fence == outer.fence
        assert outer.locked


def test_a_lost_lease_is_not_reentered(locks):
    with locks.hold(USER, max_hold=0.3) as outer:
        finished_in_time = visit(locks)
        until(lambda: outer.lost)
        with pytest.raises(LockLost):
            visit(locks)
        with pytest.raises(LockLost):
            locks.require(USER)
    assert not finished_in_time.lost


def test_require(locks):
    with pytest.raises(LockUsageError, match="does not hold"):
        locks.require(USER)
    with locks.hold(USER) as lease, locks.hold(None):
        assert locks.require(USER) is lease
        with pytest.raises(LockUsageError):
            locks.require(OTHER)
        with pytest.raises(LockUsageError):
            locks.require(None)
        lease.release()
        with pytest.raises(LockUsageError):
            locks.require(USER)


@pytest.mark.parametrize("copied", [False, True])
def test_a_spawned_thread_is_a_stranger(locks, copied):
    with locks.hold(USER):
        context = contextvars.copy_context() if copied else contextvars.Context()
        assert Task(context.run, locks.current).result() is None
        with pytest.raises(LockTimeout):
            Task(context.run, visit, locks, wait=0).result()


def test_the_next_request_on_a_reused_thread_is_a_stranger(locks):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(visit, locks).result()
        with Holder(locks), pytest.raises(LockTimeout):
            pool.submit(visit, locks, wait=0).result()

        # Even if the last one is unfinished, given that each runs in a context of its own.
        unfinished = pool.submit(contextvars.Context().run, locks.hold(USER).__enter__).result()
        with pytest.raises(LockTimeout):
            pool.submit(contextvars.Context().run, visit, locks, wait=0).result()
        unfinished.release()


def test_a_second_user_in_key_order_is_waited_for(locks):
    def both():
        with locks.hold(USER), locks.hold(OTHER) as second:
            return second.locked

    with Holder(locks, OTHER):
        task = Task(both)
        until_queued(locks, user=OTHER)
    assert task.result()


def test_a_second_user_out_of_order_is_taken_only_if_free(locks):
    with locks.hold(OTHER) as first:
        assert was_granted(visit(locks, USER))
        with Holder(locks, USER):
            with pytest.raises(WouldDeadlock, match="hold_all"):
                visit(locks, USER)
            assert locks.inspect(USER).waiters == []
        assert first.locked


def test_a_hold_in_an_asyncio_task_is_refused(locks):
    async def handler():
        visit(locks)

    with pytest.raises(LockUsageError, match="asyncio"):
        asyncio.run(handler())
    assert is_free(locks)


def test_what_the_caller_has_released_is_forgotten(locks):
    """Hand over hand, so that there is never a moment without a lease."""
    held = locks.hold(("KR", 0)).__enter__()
    for number in range(1, 50):
        previous, held = held, locks.hold(("KR", number)).__enter__()
        previous.release()
    assert [list(each.leases) for each in ownership._holdings.get()] == [[held]]
    held.release()


def test_a_greater_key_that_was_released_does_not_forbid_waiting(locks):
    with locks.hold(("KR", 1)), Holder(locks, ("KR", 2)):
        visit(locks, ("KR", 3))
        with pytest.raises(LockTimeout):
            visit(locks, ("KR", 2), wait=0.05)


def test_a_second_user_in_key_order_queues_with_its_first_try(locks):
    with Holder(locks, OTHER), locks.hold(USER):
        acquire, queued = locks._manager().store.acquire, []
        vars(locks._manager().store)["acquire"] = lambda *a: queued.append(a[1]) or acquire(*a)
        with pytest.raises(LockTimeout):
            visit(locks, OTHER, wait=0.2)
    assert queued[0] is True
