"""A `Quorum`'s servers that have just started, and may have forgotten a lock."""

import pytest

from tests.support import KEY, OTHER, USER, throughout, until
from tests.support.actors import Holder, Task, visit
from tests.support.fleets import holding, until_all_hold
from tests.support.outages import OPEN
from userlock import LockTimeout, QueueFull


@pytest.mark.parametrize("forgetting", [2, 3])
def test_a_holder_that_a_majority_forgot_reads_lost_before_another_enters(
    nodes, quorum, connect, stranger, nobody_lags, forgetting
):
    with Holder(connect(quorum, grace=2), lease=600) as first:
        until_all_hold(nodes)
        for node in nodes[:forgetting]:
            node.stop()
        for node in nodes[:forgetting]:
            node.start()
        with stranger(grace=2, on_unavailable=OPEN).hold(USER, wait=0) as second:
            assert first.lease.lost and second.locked


def test_a_restarted_server_has_no_vote_until_what_it_forgot_has_ended(
    nodes, quorum, connect, stranger
):
    nodes[2].client.set(KEY, "a split vote's", px=600_000)
    with Holder(connect(quorum, grace=1), lease=30) as first:
        until(lambda: nodes[2].calls("zrangebyscore"))  # it has refused
        nodes[0].freeze()  # soon the only one that knows of the first holder
        nodes[1].restart()
        nodes[2].client.delete(KEY)
        # A late try of the first holder may yet take the third server, for a whole lease.
        with stranger(grace=1, wait=60, on_unavailable="retry").hold(USER):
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


def test_the_quarantine_is_the_grace_unless_it_is_given(nodes, connect, nobody_lags):
    url = f"redis+quorum://{','.join(node.endpoint for node in nodes)}/1"
    nodes[0].restart()
    assert connect(url, grace=600).inspect(USER).grace == 0  # the others make a majority
    nodes[1].restart()
    assert 500 < connect(url, grace=600).inspect(USER).grace <= 600
    assert 200 < connect(f"{url}?quarantine=300", grace=600).inspect(USER).grace <= 300
    assert visit(connect(url, grace=0), wait=0).user


def test_requests_wait_it_out_as_they_do_a_grace(nodes, quorum, connect):
    for node in nodes:
        node.restart()
    kinds, locks = [], connect(quorum, grace=600, on_unavailable=OPEN)
    observer = connect(quorum, grace=600, mode="observe", on_event=lambda e: kinds.append(e.kind))
    visit(observer, ("US", 1))
    assert kinds == ["skipped"]

    waiters = [Task(visit, locks, wait=0), Task(visit, locks, OTHER, max_waiters=0)]
    throughout(0.2, lambda: not any(each.done for each in waiters))
    with pytest.raises(QueueFull):
        visit(locks, OTHER, max_waiters=0)
    locks.close()


def test_a_long_hold_outlives_a_restart_of_each_server_in_turn(nodes, quorum, connect, stranger):
    with connect(quorum).hold(USER, lease=1.5) as lease:
        for node in nodes:
            until_all_hold(nodes)
            node.restart()
        until_all_hold(nodes)
        throughout(1.6, lambda: lease.locked)
        with pytest.raises(LockTimeout):
            visit(stranger(), wait=0)
    until(lambda: not any(holding(nodes)), patience=1)


def test_a_hold_that_a_majority_has_forgotten_retakes_nothing(nodes, quorum, connect):
    with connect(quorum).hold(USER, lease=1.5) as lease:
        until_all_hold(nodes)
        for node in nodes[:2]:
            node.client.delete(KEY)
        until(lambda: lease.lost)
        throughout(0.3, lambda: not any(holding(nodes[:2])))
