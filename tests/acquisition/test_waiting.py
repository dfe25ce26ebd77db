"""Contract: who gets in, and when."""

import os
import socket
import time
from contextlib import nullcontext

import pytest
from tenacity import wait_chain, wait_fixed

from tests.support import KEY, USER, is_free, throughout, until, until_queued, was_granted
from tests.support.actors import Holder, Task, visit
from userlock import LockTimeout, LockUsageError, QueueFull, User
from userlock._acquisition import retrying
from userlock._stores import base, waiters


def test_a_request_waits_for_the_holder_then_succeeds(locks):
    with Holder(locks):
        waiter = Task(visit, locks)
        until_queued(locks)
        queued_at = time.monotonic()
        throughout(0.05, lambda: not waiter.done)
        held_up_for = time.monotonic() - queued_at
    assert waiter.result().waited >= held_up_for
    assert is_free(locks)


def test_the_same_id_in_another_region_or_prefix_is_never_blocked(locks, url, connect):
    with Holder(locks, ("KR", 1024)):
        with locks.hold(("US", 1024), wait=0) as lease:
            assert lease.locked
        with connect(url, prefix="Other").hold(("KR", 1024), wait=0) as lease:
            assert lease.locked
        with pytest.raises(LockTimeout):
            visit(locks, ("KR", "1024"), wait=0)


def test_first_come_first_served(locks):
    entered = []

    def request(number):
        with locks.hold(USER):
            entered.append(number)

    with Holder(locks):
        waiters = []
        for number in range(10):
            waiters.append(Task(request, number))
            until_queued(locks, number + 1)
    for waiter in waiters:
        waiter.result()
    assert entered == list(range(10))


def test_a_holder_that_comes_straight_back_goes_behind_the_waiter(locks):
    with locks.hold(USER):
        waiter = Holder(locks)
        until_queued(locks)
    with pytest.raises(LockTimeout):
        visit(locks, wait=0)
    waiter.entered().leave()


def test_a_release_wakes_the_waiter(url, connect, monkeypatch):
    monkeypatch.setattr(base, "PLACE_TTL", 600)
    monkeypatch.setattr(base, "KEEP_ALIVE", 600)
    locks = connect(url, lease=600, wait=100, retry_wait=wait_fixed(600))
    with Holder(locks):
        waiter = Task(visit, locks)
        until_queued(locks)
        throughout(0.2, lambda: not waiter.done)
    assert was_granted(waiter.result())


def test_the_wait_runs_out(locks):
    with Holder(locks):
        with pytest.raises(LockTimeout, match="try again") as caught:
            visit(locks, wait=0.1, label="buy")
        assert locks.inspect(USER).waiters == []
    error = caught.value
    assert (error.user, error.key, error.label) == (User(*USER), KEY, "buy")
    assert error.waited >= 0.1


def test_the_wait_ends_with_a_last_try_at_the_deadline(url, connect, monkeypatch):
    locks = connect(url, retry_wait=wait_fixed(600))
    monkeypatch.setattr(base, "KEEP_ALIVE", 600)
    monkeypatch.setattr(base, "PLACE_TTL", 600)
    with Holder(locks):
        monkeypatch.setattr(waiters, "parker_for_caller", DeafParker)
        waiter = Task(visit, locks, wait=1)
        until_queued(locks)
    assert waiter.result().waited >= 1


class DeafParker:
    def unpark(self):
        pass

    def park(self, seconds):
        time.sleep(seconds)


def test_retry_wait_sets_the_pace(url, connect):
    attempts = []

    def pace(state):
        attempts.append(state.attempt_number)
        return 0.001

    locks = connect(url, retry_wait=pace)
    with Holder(locks):
        waiter = Task(visit, locks)
        until(lambda: len(attempts) >= 100)  # more than keep-alives could make in the whole wait
    waiter.result()
    assert attempts[:3] == [1, 2, 3]


def test_a_failing_retry_wait_gives_up_its_place(url, connect):
    locks = connect(url, retry_wait=lambda state: 1 / 0)
    with Holder(locks):
        with pytest.raises(ZeroDivisionError):
            visit(locks)
        until_queued(locks, 0)


def test_a_waiter_keeps_its_place_however_slow_retry_wait_is(url, connect):
    locks = connect(url, retry_wait=wait_fixed(600), wait=30)
    with Holder(locks):
        waiter = Task(visit, locks)
        until_queued(locks)
        throughout(base.PLACE_TTL + 0.3, lambda: locks.inspect(USER).waiters)
    waiter.result()


@pytest.mark.needs_fences
def test_a_silent_waiter_is_overtaken_and_rejoins_with_its_first_ticket(url, connect, monkeypatch):
    monkeypatch.setattr(base, "PLACE_TTL", 0.5)
    monkeypatch.setattr(base, "KEEP_ALIVE", 0.05)
    silent = [True]
    locks = connect(url)
    stalling = connect(url, retry_wait=lambda state: until(lambda: not silent) * 0.05)

    def waiting():
        return [waiter.label for waiter in locks.inspect(USER).waiters]

    with Holder(locks):
        first = Task(visit, stalling, label="first")
        until(lambda: waiting() == ["first"])
        second = Holder(locks, label="second")
        until(lambda: waiting() == ["second"])
        third = Task(visit, locks, label="third")
        until(lambda: waiting() == ["second", "third"])
    with second:
        silent.clear()
        until(lambda: waiting() == ["first", "third"])
    assert first.result().fence < third.result().fence


def test_a_full_queue_refuses_at_once(url, connect):
    locks = connect(url, max_waiters=2)
    with Holder(locks):
        waiters = [Task(visit, locks) for _ in range(2)]
        until_queued(locks, 2)
        with pytest.raises(QueueFull, match="max_waiters=2"):
            visit(connect(url, max_waiters=2))
        waiters.append(Task(visit, locks, max_waiters=3))
        until_queued(locks, 3)
    assert all(was_granted(waiter.result()) for waiter in waiters)


def test_no_waiters_allowed(locks):
    assert was_granted(visit(locks, max_waiters=0))
    with Holder(locks), pytest.raises(QueueFull):
        visit(locks, max_waiters=0)


def test_inspect(locks):
    label = 'buy "it"\n{now} 김 \ud800'
    with Holder(locks, label=label):
        until(lambda: locks.inspect(USER).holders[0].age > 0.02)
        waiter = Task(visit, locks)
        until_queued(locks)
        # A quorum reads a waiter's age after a holder's, so one inspection can't order the two.
        (queued,) = locks.inspect(USER).waiters
        (holder,) = locks.inspect(USER).holders
    waiter.result()
    assert (holder.label, queued.label) == (label, "visit")
    assert holder.id != queued.id
    assert 0 <= queued.age < holder.age < 20
    for each in (holder, queued):
        assert (each.host, each.pid, each.foreign) == (socket.gethostname(), os.getpid(), False)


def test_threads_lose_no_update(locks):
    gold = [0]

    def add():
        for _ in range(10):
            with locks.hold(USER, wait=60):
                before = gold[0]
                time.sleep(0.0005)
                gold[0] = before + 1

    for task in [Task(add) for _ in range(16)]:
        task.result()
    assert gold == [160]


def test_close_ends_a_wait_and_refuses_new_holds(locks, url, connect):
    closing = connect(url)
    with Holder(locks):
        waiter = Task(visit, closing)
        until_queued(locks)
        closing.close()
        with pytest.raises(LockUsageError, match="closed"):
            waiter.result()
        until_queued(locks, 0)
    with pytest.raises(LockUsageError, match="closed"):
        visit(closing)


def test_memory_stores_are_shared_by_name(connect):
    with Holder(connect("memory://a")):
        assert visit(connect("memory://b"), wait=0).fence
        assert visit(connect("memory://"), wait=0).fence
        with pytest.raises(LockTimeout):
            visit(connect("MEMORY://a"), wait=0)


def test_an_interruption_that_is_falsy_lets_nobody_in(locks, monkeypatch):
    class Falsy(BaseException):
        def __len__(self):
            return 0

    def interrupted(*_, **__):
        raise Falsy

    with Holder(locks):
        waiter = Task(visit, locks)
        until_queued(locks)
        monkeypatch.setattr(locks._manager().store, "acquire", interrupted)
        waiters.wake_all()
        with pytest.raises(Falsy):
            waiter.result()


@pytest.mark.parametrize(("delays", "enters"), [([0.5], True), ([1.1, 1.1], False)])
def test_a_grant_that_aged_on_its_way_is_asked_for_again(locks, monkeypatch, delays, enters):
    store, delays, asked = locks._manager().store, delays[:], []
    acquire = store.acquire

    def slow_reply(*arguments, **keywords):
        asked.append(acquire(*arguments, **keywords))
        time.sleep(delays.pop() if delays else 0)
        return asked[-1]

    monkeypatch.setattr(store, "acquire", slow_reply)
    with nullcontext() if enters else pytest.raises(LockTimeout):
        visit(locks, lease=1, wait=0)
    assert [type(answer) for answer in asked] == [base.Granted] * 2


def test_tenacity_decides_when_to_stop(url, connect, monkeypatch):
    locks = connect(url, retry_wait=wait_fixed(0.01))
    monkeypatch.setattr(retrying.StopAtDeadline, "__call__", lambda _, s: s.attempt_number == 2)
    with Holder(locks), pytest.raises(LockTimeout):
        Task(visit, locks, wait=100).result()


def test_retry_wait_is_a_strategy_whose_waits_tenacity_sleeps(url, connect, monkeypatch):
    slept, idle = [], []
    chain = wait_chain(wait_fixed(0.002), wait_fixed(0.003), wait_fixed(0.004))
    monkeypatch.setattr(waiters.Waiter, "sleep", lambda _, s: slept.append(s) or time.sleep(s))
    locks = connect(url, retry_wait=lambda state: idle.append(state.idle_for) or chain(state))
    with Holder(locks):
        waiter = Task(visit, locks)
        until(lambda: len(slept) > 3)
    waiter.result()
    assert slept[:3] == [0.002, 0.003, 0.004]
    assert idle[:3] == pytest.approx([0, 0.002, 0.005])
