"""Contract: observing and switching off, and who was in the way."""

import pytest

from tests.support import KEY, OTHER, USER, is_free, throughout, until_queued
from tests.support.actors import Holder, Task, visit
from userlock import LockTimeout, LockUsageError, Mode, QueueFull, User, UserLock
from userlock.adapter import Rule, Turn
from userlock.testing import held_by_other, lose, outage


@pytest.fixture
def events():
    return []


@pytest.fixture
def in_mode(url, connect, events):
    return lambda mode, **settings: connect(url, mode=mode, on_event=events.append, **settings)


def kinds(events):
    return [str(event.kind) for event in events]


def use_every_helper(locks, lease):
    """What a handler may do in any mode. Returns whether its nested holds are locked."""
    assert locks.current() is locks.require(USER) is lease
    lease.check()
    with locks.hold(USER) as inner, locks.hold_all(USER, OTHER) as (_, other):
        return inner.locked, other.locked


def test_an_observer_holds_a_free_user_so_enforcers_wait(locks, in_mode, events):
    observing = in_mode("Observe ")
    with observing.hold(USER) as lease:
        assert use_every_helper(observing, lease) == (True, True)
        with pytest.raises(LockTimeout):
            Task(visit, locks, wait=0).result()
    assert (kinds(events)[0], is_free(locks)) == ("acquired", True)


def test_an_observer_of_a_busy_user_runs_at_once_and_never_queues(locks, in_mode, events):
    observing = in_mode(Mode.OBSERVE, max_waiters=0)
    with Holder(locks, label="export") as holder, observing.hold(USER, label="buy") as lease:
        assert (lease.locked, lease.degraded, lease.lost, lease.fence) == (
            False,
            False,
            False,
            None,
        )
        assert use_every_helper(observing, lease) == (False, True)
        assert (locks.inspect(USER).waiters, holder.lease.locked) == ([], True)
    overlapped = events[0]
    assert (overlapped.kind, overlapped.label, overlapped.blocked_by) == (
        "overlapped",
        "buy",
        "export",
    )
    assert (type(overlapped.cause), overlapped.cause.holders[0].label) == (LockTimeout, "export")
    assert (kinds(events)[-1], is_free(locks), holder.lease.lost) == ("released", True, False)


def test_an_observer_that_overlaps_holds_up_nobody(locks, in_mode):
    with Holder(locks):
        observer = Holder(in_mode("observe")).entered()
    with observer, outage(locks):
        assert visit(locks, wait=0, on_unavailable="fail_open").degraded


def test_in_an_outage_observers_run_side_by_side_without_the_policy(in_mode, events):
    observing = in_mode("observe", on_unavailable=lambda _: pytest.fail("it was asked"))
    with outage(observing), Holder(observing), observing.hold(USER) as lease:
        assert (lease.degraded, use_every_helper(observing, lease)) == (True, (False, False))
    assert set(kinds(events)) == {"failed_open", "released"}


def test_an_observer_runs_despite_a_wrong_password(server, connect, caplog):
    observing = connect(server.url.replace("//", "//nobody:wrong@"), mode="observe")
    assert (visit(observing).degraded, "run without the lock" in caplog.text) == (True, True)


def test_an_observer_that_loses_its_lease_is_not_stopped(in_mode, events):
    observing = in_mode("observe")
    with observing.hold(USER) as lease:
        lose(observing, USER)
        assert (lease.lost, use_every_helper(observing, lease)) == (True, (False, True))
    assert "lost" in kinds(events)


def test_off_sends_nothing_and_has_no_max_hold(proxy, connect, events):
    locks = connect(proxy.url, mode="OFF", on_event=events.append)
    with Holder(locks), locks.hold(USER, max_hold=0.001) as lease:
        throughout(0.02, lambda: not lease.lost)
        assert (use_every_helper(locks, lease), lease.locked) == ((False, False), False)
    assert (kinds(events), lease.lost, proxy.connections) == (["skipped"] * 3, False, 0)


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_asking_for_more_inside_is_logged_and_not_refused(in_mode, caplog, mode):
    locks = in_mode(mode)
    with locks.hold(USER, shared=True):
        assert visit(locks).user == User(*USER)
    assert "enforcing would fail" in caplog.text


def test_the_hook_is_asked_for_each_request_and_a_nested_hold_keeps_its_answer(in_mode):
    answers, asked = ["off", Mode.ENFORCE], []
    locks = in_mode(lambda *question: asked.append(question) or answers.pop(0))
    for is_locked in (False, True):
        with locks.hold(None), locks.hold(USER, label="buy") as lease:
            assert use_every_helper(locks, lease) == (is_locked, is_locked)
    assert asked == [(User(*USER), "buy")] * 2


@pytest.mark.parametrize("hook", [lambda *_: 1 / 0, lambda *_: None, lambda *_: False])
def test_a_hook_that_gives_no_mode_enforces(locks, in_mode, hook):
    with Holder(locks), pytest.raises(LockTimeout):
        visit(in_mode(hook), wait=0)


def test_the_tests_other_holder_is_real_in_every_mode(in_mode):
    locks = in_mode("off")
    with held_by_other(locks, USER) as lease:
        assert lease.locked


@pytest.mark.parametrize("wrong", ["on", "", None, True])
def test_a_wrong_mode(wrong):
    with pytest.raises(LockUsageError, match="mode must be"):
        UserLock("memory://", mode=wrong)


def test_a_wait_and_a_refusal_name_the_holder(locks, in_mode, events):
    heard = in_mode("enforce")
    with Holder(locks, label="export"):
        with pytest.raises(QueueFull):
            visit(heard, max_waiters=0)
        waiter = Task(visit, heard)
        until_queued(locks)
    waiter.result()
    visit(heard)
    blocked = [(str(e.kind), e.blocked_by) for e in events if e.kind != "released"]
    assert blocked == [("busy", "export"), ("acquired", "export"), ("acquired", None)]


@pytest.mark.parametrize(
    ("value", "label"),
    [
        (b"theirs", "foreign"),
        (b"userlock/1\nheld 9999999999999 1 1 aa-01 x {}\n", "unknown"),
        (b'userlock/1\nheld 9999999999999 1 1 aa-01 x {"label":\xff}\n', "unknown"),
        (b'userlock/1\nheld 9999999999999 1 1 aa-01 x {"label":7}\n', "unknown"),
    ],
)
def test_a_holder_that_is_not_ours_has_a_label_too(server, connect, events, value, label):
    server.client.set(KEY, value, px=60_000)
    visit(connect(server.url, mode="observe", on_event=events.append))
    assert events[0].blocked_by == label


def test_a_refusal_that_an_adapter_answers_is_logged_sparingly(locks, caplog):
    def request(on_refusal):
        with Turn() as turn:
            turn.take(locks, Rule("buy"), lambda: USER, within=0, on_refusal=on_refusal)

    def raise_again(error):
        raise error

    with held_by_other(locks, USER, label="export"):
        with pytest.raises(LockTimeout):
            request(raise_again)
        assert caplog.records == []
        request(str)
        request(str)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert [word in record.message for word in ("'buy'", "KR:1024", "'export'")] == [True] * 3
