"""A new primary grants no lock for a while."""

import pytest

from tests.support import (
    OTHER,
    USER,
    as_another_process,
    is_free,
    throughout,
    until,
    until_queued,
)
from tests.support.actors import Holder, Task, visit
from tests.support.outages import OPEN
from tests.support.takeovers import ENDLESS, has_grace_ended
from userlock import LockTimeout, QueueFull
from userlock.adapter import Rule, Turn


def test_a_release_hands_over_to_nobody_during_the_grace(own_server, locks, connect, watch):
    """The second shared holder has yet to reclaim, so the waiter would run beside it."""
    with Holder(locks, shared=True) as first, Holder(locks, shared=True) as second:
        own_server.restart()
        waiting = as_another_process(connect(own_server.url))
        waiter = Task(visit, waiting)
        until_queued(locks)
        first.leave()
        assert locks.inspect(USER).holders == []
        watch()
        until(lambda: second.lease.lost or locks.inspect(USER).holders)
        assert (first.lease.lost, second.lease.lost, waiter.done) == (False, False, False)
        waiting.close()


def test_a_waiter_does_not_enter_on_an_offer_during_the_grace(own_server, locks, graceless):
    own_server.restart()
    with Holder(graceless):
        waiter = Task(visit, locks)
        until_queued(locks)
    until(lambda: locks.inspect(USER).holders)  # a reservation
    throughout(0.15, lambda: not waiter.done)
    locks.close()


def test_a_waiter_whose_place_outlives_a_promotion_hears_of_the_grace(
    own_server, locks, graceless, monkeypatch
):
    monkeypatch.setattr("userlock._stores.redis.keep_alives.interval", lambda: 0.05)
    with Holder(graceless):
        waiter = Task(visit, locks, wait=60, on_unavailable="retry")
        until_queued(locks)
        (kept,) = locks._manager().store._keep_alives.places.values()
        own_server.promote()
        until(lambda: kept.is_asking)
    throughout(0.1, lambda: not waiter.done)
    locks.close()


def test_requests_queue_in_order_and_the_grace_is_no_part_of_their_wait(own_server, connect):
    locks, entered = connect(own_server.url, grace=2, on_unavailable=OPEN), []

    def request(number):
        with locks.hold(USER, wait=1.9) as lease:
            entered.append((number, lease.locked, has_grace_ended(own_server)))

    own_server.restart()
    impatient = [Task(visit, locks, OTHER, wait=0), Task(visit, locks, ("US", 1), max_waiters=0)]
    requests = []
    for number in range(3):
        requests.append(Task(request, number))
        until(lambda: len(locks.inspect(USER).waiters) == len(requests) or entered)
    for each in requests:
        each.result()
    assert entered == [(number, True, True) for number in range(3)]
    assert all(each.result().fence for each in impatient)


def test_after_the_grace_a_request_waits_only_as_it_would_have(own_server, connect, graceless):
    locks = connect(own_server.url, grace=1)
    own_server.restart()
    with Holder(graceless), Holder(graceless, OTHER):
        capped = Task(visit, locks, OTHER, max_waiters=0, wait=60)
        with pytest.raises(LockTimeout):
            visit(locks, wait=0)
        assert has_grace_ended(own_server)
        with pytest.raises(QueueFull):
            capped.result()


def test_a_nested_hold_out_of_order_waits_for_the_grace(own_server, connect):
    locks = connect(own_server.url, grace=0.2)
    with locks.hold(OTHER):
        own_server.promote()
        assert visit(locks, USER).fence


@pytest.mark.parametrize("cap", [0, 1, 2])
def test_max_waiters_applies(own_server, locks, cap):
    own_server.restart()
    waiters = [Task(visit, locks, max_waiters=cap) for _ in range(max(cap, 1))]
    until_queued(locks, len(waiters))
    with pytest.raises(QueueFull):
        visit(locks, max_waiters=cap)
    locks.close()


def test_a_requests_own_limit_includes_the_grace(own_server, locks):
    own_server.restart()
    with pytest.raises(LockTimeout, match="Redis server is new"), Turn() as turn:
        turn.take(locks, Rule("buy"), user=lambda: USER, within=0.05)
    assert is_free(locks)


def test_an_observer_runs_at_once(own_server, connect):
    events = []
    locks = connect(own_server.url, grace=ENDLESS, mode="observe", on_event=events.append)
    own_server.restart()
    with locks.hold(USER) as lease:
        assert not lease.locked and own_server.calls("pexpire") == 0 and is_free(locks)
    assert [event.kind for event in events] == ["skipped"]


def test_a_request_that_has_seen_a_grace_does_not_fail_open(own_server, locks, monkeypatch):
    monkeypatch.setattr("userlock._stores.redis.store.interval", lambda: 0.02)
    own_server.restart()
    waiter = Task(visit, locks, on_unavailable=OPEN)
    until_queued(locks)
    own_server.stop()
    throughout(0.15, lambda: not waiter.done)
    locks.close()
