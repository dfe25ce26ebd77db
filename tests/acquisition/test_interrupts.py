"""Contract: a KeyboardInterrupt at any point reaches the caller and leaves nothing behind."""

import itertools
import sys
import time

import pytest

from tests.support import OTHER, USER, is_free, until, was_granted
from tests.support.actors import Task, visit
from tests.support.interrupts import (
    Interrupter,
    assert_nothing_is_left,
    interrupt_everywhere,
)
from userlock import LockUsageError
from userlock._runtime import native
from userlock._stores import base


@pytest.fixture
def locks(url, connect, monkeypatch):
    # Nothing may go away by expiring.
    monkeypatch.setattr(base, "PLACE_TTL", 600)
    locks = connect(url, lease=600, max_hold=None)
    visit(locks)
    return locks


def test_in_a_plain_hold(locks):
    interrupt_everywhere(lambda: visit(locks), lambda: assert_nothing_is_left(locks))


def test_in_a_guard_of_two_users_that_reenters_and_releases_early(locks):
    @locks.guard(user=lambda: USER, also=lambda: [OTHER])
    def gift():
        visit(locks)
        locks.current().release()

    interrupt_everywhere(gift, lambda: assert_nothing_is_left(locks))


def test_in_a_guarded_generator(locks):
    stream = locks.guard(user=lambda: USER)(lambda: (yield))
    interrupt_everywhere(lambda: list(stream()), lambda: assert_nothing_is_left(locks))


def test_in_an_inner_hold_the_outer_one_is_unharmed(locks):
    with locks.hold(USER) as outer:

        def check():
            assert locks.current() is outer
            assert outer.locked
            assert outer._acquisition.leases == {outer}

        interrupt_everywhere(lambda: [visit(locks), visit(locks)], check)


def test_while_waiting_and_during_the_hand_over(locks, url, connect):
    blockers = []

    def let_in(_):
        Task(blockers[-1].release).result()
        return 0

    def block():
        blockers.append(Task(locks.hold(USER).__enter__).result())

    def check():
        blockers[-1].release()
        assert_nothing_is_left(locks)
        block()

    waiting = connect(url, lease=600, max_hold=None, retry_wait=let_in)
    block()
    interrupt_everywhere(lambda: visit(waiting), check)
    blockers[-1].release()


@pytest.mark.needs_fences
def test_callers_that_share_the_connection_get_their_own_replies(locks):
    stopped = []

    def bystander(number):
        fence = 0
        while not stopped:
            with locks.hold(("US", number), wait=0) as lease:
                assert locks.inspect(("US", number)).holders[0].label.endswith("bystander")
                time.sleep(0.0005)  # under gevent, the memory store would never let others run
            assert lease.fence > fence
            assert not lease.lost
            fence = lease.fence

    bystanders = [Task(bystander, number) for number in range(3)]
    try:
        interrupt_everywhere(lambda: visit(locks), lambda: until(lambda: is_free(locks)))
    finally:
        stopped.append(True)
        for task in bystanders:
            task.result()


def test_a_finalizer_that_uses_the_lock_at_any_point_hangs_nothing(locks):
    third = ("US", 4)  # on the same shard of a cluster as USER
    outcomes = set()

    def finalize():
        dropped.release()
        try:
            outcomes.add(was_granted(visit(locks, third)))
        except LockUsageError as error:
            outcomes.add("finalizers" in str(error) and "refused")

    for nth in itertools.count():
        dropped = Task(locks.hold(OTHER).__enter__).result()
        interrupter = Interrupter(nth, finalize)
        try:
            sys.setprofile(interrupter)
            visit(locks)
        finally:
            sys.setprofile(None)
        dropped.release()
        assert_nothing_is_left(locks)
        if not interrupter.fired:
            break
    assert outcomes == {True, "refused"}


def test_a_finalizer_on_a_background_thread_cannot_make_it_wait(locks):
    outcomes = []

    def finalize():
        dropped.release()
        with pytest.raises(LockUsageError, match="finalizers"):
            visit(locks)
        outcomes.append("refused")

    dropped = Task(locks.hold(OTHER).__enter__).result()
    native.start_thread(finalize)
    until(lambda: outcomes)
    assert_nothing_is_left(locks)
