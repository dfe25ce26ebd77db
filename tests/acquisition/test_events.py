"""What listeners are told, and what they can't harm."""

import dataclasses
import pickle
import time

import pytest
import redis

from tests.support import (
    KEY,
    OTHER,
    PAST_A_LEASE,
    SHORT_LEASE,
    USER,
    throughout,
    until,
    until_queued,
    was_granted,
)
from tests.support.actors import Holder, Task, visit
from tests.support.interrupts import interrupt_everywhere
from userlock import (
    Decision,
    EventKind,
    LockLost,
    LockTimeout,
    LockUnavailable,
    LockUsageError,
    QueueFull,
    User,
    UserLock,
    read_only,
)
from userlock.pipeline import LockBehavior
from userlock.testing import held_by_other, lose, outage


@pytest.fixture
def events():
    return []


@pytest.fixture
def heard(url, connect, events):
    return connect(url, on_event=events.append)


def kinds(events):
    return [str(event.kind) for event in events]


def test_a_hold_that_waited(locks, heard, events):
    def buy():
        with heard.hold(USER, label="buy") as lease:
            visit(heard)  # re-entry is no event
            time.sleep(0.02)
            assert kinds(events) == ["acquired"]
        return lease

    with held_by_other(locks, USER):
        request = Task(buy)
        until_queued(locks)
    waited = request.result().waited
    acquired, released = events
    assert dataclasses.astuple(acquired) == (
        "acquired",
        ("KR", "1024"),
        "buy",
        waited,
        0,
        None,
        "held_by_other",
    )
    assert (released.kind, released.user, released.waited) == ("released", User(*USER), waited)
    assert released.held >= 0.02
    with pytest.raises(dataclasses.FrozenInstanceError):
        acquired.label = "other"


def test_several_users_are_announced_once_all_are_held(locks, heard, events):
    with held_by_other(locks, OTHER), pytest.raises(LockTimeout) as caught:
        with heard.hold_all(USER, OTHER, wait=0.01):
            pass
    (busy,) = events
    assert (busy.kind, busy.user, busy.cause) == (EventKind.BUSY, User(*OTHER), caught.value)
    assert busy.waited >= 0.01
    with heard.hold_all(USER, OTHER):
        pass
    assert kinds(events[1:]) == ["acquired", "acquired", "released", "released"]


def test_requests_without_a_lock(heard, events):
    @read_only
    def look(*_):
        pass

    visit(heard, None)
    heard.guard(user=lambda: USER)(look)()
    LockBehavior(heard, user=lambda _: USER)(7, look)
    assert [(e.kind, e.user, e.label) for e in events] == [
        ("anonymous", None, "visit"),
        ("read_only", None, "look"),
        ("read_only", None, "int"),
    ]


def test_a_loss_is_announced_once(heard, events):
    with heard.hold(USER, max_hold=0.05) as lease:
        until(lambda: len(events) == 2)
        assert lease.lost
    assert kinds(events) == ["acquired", "lost", "released"]
    assert isinstance(events[1].cause, LockLost)


def test_an_outage_from_start_to_end(own_server, connect, events, caplog):
    locks = connect(own_server.url, on_event=[events.append])
    own_server.stop()
    with pytest.raises(LockUnavailable) as caught:
        visit(locks)
    assert (events[0].kind, events.pop().cause) == ("unavailable", caught.value)
    for _ in range(30):
        visit(locks, on_unavailable=Decision.FAIL_OPEN)
    assert kinds(events[:2]) == ["failed_open", "released"]
    assert isinstance(events[0].cause, redis.ConnectionError)
    own_server.start()
    until(lambda: events[-1].kind == "breaker_closed")
    opened, closed = [event for event in events if event.kind.startswith("breaker")]
    assert (opened.user, opened.label, closed.cause) == (None, closed.label, None)
    assert own_server.endpoint in opened.label
    assert isinstance(opened.cause, redis.ConnectionError)
    assert len(caplog.records) == 1


def test_a_faulty_listener_or_hook_harms_nobody_and_is_logged_once(url, connect, events, caplog):
    locks = connect(url, on_event=[lambda _: 1 / 0, events.append], on_unavailable=lambda _: 1 / 0)
    for _ in range(5):
        assert was_granted(visit(locks))
        with outage(locks), pytest.raises(LockUnavailable):
            visit(locks)
    assert kinds(events) == ["acquired", "released", "unavailable"] * 5
    assert len(caplog.records) == 2


def test_a_slow_listener_spends_neither_the_lease_nor_max_hold(url, connect):
    locks = connect(
        url, on_event=lambda event: time.sleep(PAST_A_LEASE * (event.kind == "acquired"))
    )
    with locks.hold(USER, lease=SHORT_LEASE, max_hold=SHORT_LEASE) as lease:
        assert lease.locked
        until(lambda: lease.lost)


def test_a_listener_that_hangs_does_not_keep_the_lock_for_good(locks, url, connect, monkeypatch):
    monkeypatch.setattr("userlock._api.taking.LISTENERS_PATIENCE", 0.1)
    heard, followed = [], []
    hanging = connect(url, on_event=lambda event: heard.append(event) or until(lambda: followed))
    request = Task(visit, hanging, max_hold=0.2)
    until(lambda: heard)
    followed.append(visit(locks))
    assert request.result().lost


def test_a_listener_that_is_stuck_on_a_loss_delays_no_renewal(url, connect, events):
    unstuck = []

    def listener(event):
        if event.kind == "lost":
            events.append(event)
            until(lambda: unstuck)

    locks = connect(url, on_event=listener)
    with Holder(locks, OTHER, max_hold=0.05), locks.hold(USER, lease=SHORT_LEASE) as lease:
        until(lambda: events)
        try:
            throughout(2 * SHORT_LEASE, lambda: lease.locked)
        finally:
            unstuck.append(True)


def test_a_listener_that_exits_in_the_background_silences_no_later_loss(url, connect, events):
    def listener(event):
        if event.kind == "lost":
            events.append(event)
            raise SystemExit

    locks = connect(url, on_event=listener)
    for count in (1, 2):
        with locks.hold(USER, max_hold=0.02):
            until(lambda count=count: len(events) == count)


def test_the_lock_is_free_when_the_release_is_announced(locks, url, connect, events):
    visit(connect(url, on_event=lambda _: events.append(len(locks.inspect(USER).holders))))
    assert events == [1, 0]


def test_an_interrupt_never_leaves_a_lock_behind_a_listener(connect, events):
    locks = connect("memory://", lease=600, on_event=events.append)
    visit(locks)
    interrupt_everywhere(
        lambda: visit(locks), lambda: until(lambda: not locks.inspect(USER).holders)
    )


def test_a_lease_that_is_taken_away(heard, events):
    with heard.hold(USER):
        lose(heard, USER)
    assert kinds(events) == ["acquired", "lost", "released"]


@pytest.mark.parametrize("wrong", ["print", [print, 7], list, 7])
def test_wrong_listeners(wrong):
    with pytest.raises(LockUsageError, match="on_event"):
        UserLock("memory://", on_event=wrong)


@pytest.mark.needs_scopes
def test_a_refusal_says_who_held_the_lock_and_for_how_long(locks):
    mail = held_by_other(locks, USER, label="read mail", resources={"mail"})
    with mail, held_by_other(locks, USER, label="export", resources={"bag"}):
        with pytest.raises(LockTimeout, match=r"held by 'export' \(pid \d+ on .*\) for \d") as late:
            visit(locks, wait=0.05, resources={"bag"})
        with pytest.raises(QueueFull, match=r"'read mail'.* and 'export'"):
            visit(locks, max_waiters=0)
    (holder,) = pickle.loads(pickle.dumps(late.value)).holders
    assert (holder.label, holder.age >= 0.05) == ("export", True)


def test_a_refusal_names_another_service_or_a_block_that_failed_open(server, connect):
    locks = connect(server.url, wait=0, on_unavailable=Decision.FAIL_OPEN)
    with outage(locks), Holder(locks, label="chat"), pytest.raises(LockTimeout, match="by 'chat'"):
        visit(locks)
    server.client.set(KEY, "theirs", px=60_000)
    with pytest.raises(LockTimeout, match="another service"):
        visit(locks)
