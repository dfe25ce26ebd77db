"""Whose a lease is, around turns, generators and copied contexts."""

import inspect
import itertools
import sys
from contextlib import suppress
from contextvars import copy_context

import pytest

from tests.support import OTHER, USER, is_free, until
from tests.support.actors import Task, visit
from tests.support.interrupts import Interrupter
from userlock import LockTimeout, LockUsageError, WouldDeadlock
from userlock._leases import ownership
from userlock.adapter import Rule, Turn
from userlock.testing import held_by_other, wait_until_queued


def take(locks, user=USER):
    turn = Turn()
    turn.take(locks, Rule("request"), lambda: user)
    return turn


def assert_stranger(locks):
    assert locks.current() is None
    with pytest.raises(LockTimeout):
        visit(locks, wait=0)


def test_a_turn_keeps_what_it_takes_after_an_inner_one_has_ended(locks):
    with Turn() as turn:
        take(locks, OTHER).end()
        turn.take(locks, Rule("request"), lambda: USER)
        body = turn.cover([])
    assert_stranger(locks)
    body.close()


def test_a_context_copied_inside_is_a_stranger_while_the_turn_is_suspended(locks):
    turn = take(locks)
    inside = copy_context()
    turn.suspend()
    inside.run(assert_stranger, locks)
    turn.end()


def test_a_context_copied_between_two_holds_is_a_stranger_to_the_second(locks):
    visit(locks)
    between = copy_context()
    with locks.hold(USER):
        between.run(assert_stranger, locks)


def test_a_body_may_go_on_in_a_copy_that_has_leases_of_its_own(locks):
    turn = take(locks)
    inside, body = copy_context(), turn.cover(iter(lambda: locks.require(USER).locked, None))

    def go_on():
        with locks.hold(OTHER):
            return next(body)

    assert Task(inside.run, go_on).result()
    body.close()


def test_a_listener_may_take_a_lock_and_the_block_stays_the_owner(url, connect):
    other, seen = connect(url), []

    def listener(event):
        if event.kind == "acquired":
            seen.append((visit(other, OTHER).user, visit(other, wait=0).fence))

    locks = connect(url, on_event=listener)
    with locks.hold(USER) as lease:
        assert (locks.current(), seen[0][1]) == (lease, lease.fence)


def test_a_key_that_was_only_reentered_counts_for_the_order(locks):
    @locks.guard(user=lambda: OTHER)
    def stream():
        yield
        yield visit(locks, USER, wait=0.05)

    with locks.hold(OTHER):
        next(items := stream())
    with held_by_other(locks, USER), pytest.raises(WouldDeadlock):
        next(items)


def test_a_hold_in_the_mode_hook_does_not_hide_the_order(url, locks, connect):
    def mode(*_):
        visit(locks, ("KR", 1))
        return "enforce"

    hooked = connect(url, mode=mode)

    @hooked.guard(user=lambda: OTHER)
    def stream():
        yield visit(hooked, USER, wait=0.05)

    with held_by_other(locks, USER), pytest.raises(WouldDeadlock):
        next(stream())


def test_a_hold_in_the_mode_hook_does_not_hide_the_lease(url, locks, connect):
    def mode(*_):
        visit(locks, OTHER)
        return "enforce"

    hooked = connect(url, mode=mode)
    with hooked.hold(USER) as lease:
        assert hooked.current() is lease
        assert visit(hooked, wait=0).fence == lease.fence


@pytest.mark.parametrize("users", [[USER], [USER, OTHER], [None]], ids=["one", "two", "anonymous"])
def test_a_signal_handlers_hold_never_hides_the_lease_that_it_interrupts(connect, users):
    locks = connect("memory://")

    def signal_handler():
        with suppress(LockUsageError):
            visit(locks, ("KR", 1))

    for nth in itertools.count():
        interrupter = Interrupter(nth, signal_handler)
        try:
            sys.setprofile(interrupter)
            with locks.hold(*users) if len(users) == 1 else locks.hold_all(*users):
                sys.setprofile(None)
                assert len(ownership.owned()) == len(users), nth
        finally:
            sys.setprofile(None)
        if not interrupter.fired:
            assert nth > 10
            return


def test_a_turn_that_is_ended_during_its_wait_never_runs(locks):
    turns = []

    def request():
        turns.append(Turn())
        turns[0].take(locks, Rule("request"), lambda: USER)

    with held_by_other(locks, USER):
        waiter = Task(request)
        wait_until_queued(locks, USER)
        turns[0].end()
    with pytest.raises(LockUsageError, match="ended"):
        waiter.result()
    until(lambda: is_free(locks))


def test_turns_that_overlap_leave_no_trail(locks):
    turn = take(locks, ("KR", 0))
    for number in range(1, 30):
        previous, turn = turn, take(locks, ("KR", number))
        previous.end()
    assert len(ownership._holdings.get()) <= 2
    turn.end()


@pytest.mark.parametrize("look", [lambda it: hasattr(it, "__exit__"), inspect.getmembers])
def test_looking_at_a_turn_or_a_block_releases_nothing(locks, look):
    turn = take(locks)
    look(turn)
    assert turn.leases[0].locked
    turn.end()

    block = locks.hold(USER)
    seen = look(block)
    lease = block.__enter__()
    del seen
    assert lease.locked
    lease.release()


def test_a_turn_can_answer_its_own_refusal(locks):
    with held_by_other(locks, USER), Turn() as turn:
        answer = turn.take(locks, Rule("request"), lambda: USER, within=0, on_refusal=type)
        assert (answer, turn.refused, turn.leases) == (LockTimeout, True, ())
    with Turn() as turn:
        assert turn.take(locks, Rule("request"), lambda: USER, on_refusal=type) is None
        assert (turn.refused, turn.leases[0].locked) == (False, True)


@pytest.mark.parametrize("after", ["nothing", "a refusal", "a refusal that was raised", "its end"])
def test_a_turn_without_its_lock_calls_no_handler(locks, after):
    with Turn() as turn:
        if after == "its end":
            turn.take(locks, Rule("request"), lambda: USER)
            turn.end()
        elif after != "nothing":
            on_refusal = type if after == "a refusal" else None
            with held_by_other(locks, USER), suppress(LockTimeout):
                turn.take(locks, Rule("request"), lambda: USER, within=0, on_refusal=on_refusal)
        with pytest.raises(LockUsageError, match="must not run"):
            turn.call(lambda: pytest.fail("it ran"))
        with pytest.raises(LockUsageError, match="must not run"):
            turn.start_run(None)
