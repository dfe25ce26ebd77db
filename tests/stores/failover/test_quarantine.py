"""A `Quorum`'s servers that have just started, and may have forgotten a lock."""

import pytest

from tests.support import KEY, USER, throughout, until
from tests.support.actors import Holder, Task, visit
from userlock import (
    Decision,
    LockTimeout,
    LockUnavailable,
)

OPEN = Decision.FAIL_OPEN


def until_mature(nodes, lease):
    until(lambda: all(node.client.info()["uptime_in_seconds"] > lease + 1 for node in nodes))


def test_a_restarted_server_helps_no_second_holder_among_young_ones(
    nodes, quorum, connect, stranger
):
    nodes[2].stop()
    with connect(quorum).hold(USER) as lease:
        nodes[2].start()
        nodes[1].restart()
        with pytest.raises(LockTimeout):
            visit(stranger(), wait=0.3)
        assert lease.locked
    assert visit(stranger(), wait=0).user


def test_a_server_seen_to_restart_is_no_founder(nodes, quorum, connect):
    locks = connect(quorum)
    visit(locks)
    nodes[0].stop()
    nodes[1].restart()
    with pytest.raises(LockUnavailable, match="quarantine"):
        visit(locks)


def test_a_restarted_server_has_no_vote_until_what_it_forgot_has_ended(
    nodes, quorum, connect, stranger, monkeypatch
):
    monkeypatch.setattr("userlock._stores.quorum.tally.STARTED_TOGETHER", 0.5)
    monkeypatch.setattr("userlock._stores.quorum.store.QUARANTINE", 1)
    until_mature(nodes, lease=1)
    nodes[2].client.set(KEY, "a split vote's", px=600_000)
    locks = connect(quorum)
    with Holder(locks, lease=600) as first:
        until(lambda: nodes[2].calls("zrangebyscore"))  # it has refused
        nodes[2].client.delete(KEY)
        nodes[1].restart()
        nodes[0].freeze()  # the only one that knows of the first holder
        with stranger(lease=0.2, on_unavailable=Decision.RETRY).hold(USER):
            assert first.lease.lost
        nodes[0].thaw()


def test_a_slow_server_is_waited_for_when_its_vote_decides(nodes, quorum, connect):
    locks = connect(quorum, redis_timeout=30, on_unavailable=OPEN)
    visit(locks)
    nodes[1].restart()
    nodes[0].freeze()
    request = Task(visit, locks)
    throughout(0.4, lambda: not request.done)
    nodes[0].thaw()
    assert not request.result().degraded


def test_a_given_quarantine_makes_no_exception(nodes, connect):
    locks = connect(f"redis+quorum://{','.join(n.endpoint for n in nodes)}/1?quarantine=1.5")
    with pytest.raises(LockUnavailable, match=r"quarantine for 1\.5 s"):
        visit(locks)
    assert visit(locks, on_unavailable=Decision.RETRY).user


def test_a_long_hold_outlives_a_restart_of_each_server_in_turn(nodes, quorum, connect, stranger):
    with connect(quorum).hold(USER, lease=1.5) as lease:
        for node in nodes:
            until(lambda: all(each.client.exists(KEY) for each in nodes))
            node.restart()
        until(lambda: all(each.client.exists(KEY) for each in nodes))
        throughout(1.6, lambda: lease.locked)
        with pytest.raises(LockTimeout):
            visit(stranger(), wait=0)
    until(lambda: not any(each.client.exists(KEY) for each in nodes), patience=1)


def test_a_hold_that_a_majority_has_forgotten_retakes_nothing(nodes, quorum, connect):
    with connect(quorum).hold(USER, lease=1.5) as lease:
        until(lambda: all(each.client.exists(KEY) for each in nodes))
        for node in nodes[:2]:
            node.client.delete(KEY)
        until(lambda: lease.lost)
        throughout(0.3, lambda: not any(each.client.exists(KEY) for each in nodes[:2]))
