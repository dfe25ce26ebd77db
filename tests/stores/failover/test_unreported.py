"""How an overlap goes unreported on Sentinel, step by step and without chance."""

from contextlib import closing

import pytest

from tests.support import USER, until
from tests.support.actors import Task, visit
from tests.support.fleets import SERVICE, SentinelFleet, cut_replication
from tests.support.proxy import Proxy
from userlock import LockUnavailable


@pytest.fixture
def fleet(tmp_path):
    with SentinelFleet(tmp_path) as fleet:
        yield fleet


def test_a_replaced_primary_answers_the_release_of_a_process_that_has_not_heard(fleet, connect):
    with closing(Proxy(fleet.sentinels[0])) as sentinel:
        url = f"redis+sentinel://127.0.0.1:{sentinel.address[1]}/{SERVICE}"
        uninformed, confirmed = connect(url, lease=60), connect(url, replicas=1, prefix="other")
        visit(confirmed)
        cut_replication(fleet.primary())
        with uninformed.hold(USER) as first:
            sentinel.partitioned = True  # which draws out the 0.1 s until it would ask again
            fleet.fail_over()
            second = Task(visit, connect(fleet.url, grace=0.1), wait=0).result()
            assert first.locked
        assert not first.lost and not second.lost
        with pytest.raises(LockUnavailable, match="too few replicas"):
            visit(confirmed)


def test_a_process_that_has_heard_is_told_though_the_old_primary_answers(fleet, connect):
    locks, old = connect(fleet.url, lease=60, grace=0), fleet.primary()
    cut_replication(old)
    with locks.hold(USER) as first:
        fleet.fail_over()
        until(lambda: not locks.inspect(USER).holders)
    assert first.lost
    assert old.client.exists(locks.key(USER))


def test_a_forgotten_holder_whose_release_gets_no_answer(fleet, connect):
    old = fleet.primary()
    with connect(fleet.url, lease=60, redis_timeout=0.5).hold(USER) as first:
        old.client.flushall()
        second = Task(visit, connect(fleet.url), wait=0).result()
        old.freeze()
    old.thaw()
    assert not first.lost and not second.lost
