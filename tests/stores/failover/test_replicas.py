"""`replicas=N`: a grant or a renewal counts only once replicas have it."""

import pytest

from tests.support import KEY, OTHER, USER, is_free, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.checks import RIGHTS, assert_never_fails_open, url_with_rights
from tests.support.fleets import Fleet, cut_replication, follow, mend_replication
from tests.support.proxy import Proxy
from userlock import Decision, LockLost, LockTimeout, LockUnavailable, LockUsageError, UserLock


@pytest.fixture
def pair(start_fleet):
    primary, replica = start_fleet(Fleet, 2).servers
    follow(replica, primary)
    return primary, replica


def test_a_holder_that_entered_survives_a_promotion(pair, connect):
    primary, replica = pair
    with connect(primary.url, replicas="1").hold(USER):
        primary.stop()
        replica.client.replicaof("NO", "ONE")
        with pytest.raises(LockTimeout):
            visit(connect(replica.url), wait=0)


def test_an_unconfirmed_grant_is_an_outage_and_is_given_back(pair, connect):
    locks = connect(pair[0].url, replicas=2, redis_timeout=0.6)
    with pytest.raises(LockUnavailable, match="1 of 2"):
        visit(locks)
    assert is_free(locks)
    with locks.hold(USER, on_unavailable=Decision.FAIL_OPEN) as lease:
        assert lease.degraded
        until(lambda: is_free(locks))


def test_a_lock_that_is_handed_over_is_confirmed_too(pair, connect):
    primary, _ = pair
    locks = connect(primary.url, replicas=1, redis_timeout=0.6)
    with Holder(locks):
        waiter = Task(visit, locks)
        until_queued(locks)
        until(primary.listeners)
        cut_replication(primary)
    with pytest.raises(LockUnavailable, match="0 of 1"):
        waiter.result()
    assert is_free(locks)


def test_an_unconfirmed_renewal_extends_nothing(pair, connect):
    primary, _ = pair
    with connect(primary.url, replicas=1, redis_timeout=0.6).hold(USER, lease=1) as lease:
        cut_replication(primary)
        until(lambda: lease.lost)
        assert primary.client.exists(KEY)
        with pytest.raises(LockLost, match="renewed in time"):
            lease.check()


def test_a_grant_that_is_sent_again_is_written_and_confirmed_again(pair, connect):
    primary, _ = pair
    proxy = Proxy(primary)
    with UserLock(proxy.url, replicas=1, redis_timeout=0.6) as locks:
        visit(locks)
        cut_replication(primary)
        proxy.drop_reply()
        with pytest.raises(LockUnavailable, match="0 of 1"):
            visit(locks)
    proxy.close()


def test_the_breaker_stays_open_until_the_replicas_are_back(pair, connect):
    primary, _ = pair
    locks = connect(primary.url, replicas=1, redis_timeout=0.4, on_unavailable=Decision.FAIL_OPEN)
    cut_replication(primary)
    assert all(visit(locks, OTHER).degraded for _ in range(5))
    before = primary.calls("wait")
    until(lambda: primary.calls("wait") > before + 1)
    assert locks._manager().store._servers.breaker.is_open()
    retrying = Task(visit, locks, on_unavailable=Decision.RETRY, wait=30)
    mend_replication(primary)
    assert retrying.result().fence


def test_waiting_and_releasing_ask_no_replica(pair, connect):
    primary, _ = pair
    locks, before = connect(primary.url, replicas=1), primary.calls("wait")
    with Holder(locks), pytest.raises(LockTimeout):
        visit(locks, wait=0.1)
    assert primary.calls("wait") == before + 1


def test_wrong_set_ups(own_server, connect):
    url = url_with_rights(own_server, f"{RIGHTS} -wait")
    assert_never_fails_open(connect(url, replicas=1), "ACL")
    until(lambda: not own_server.client.exists(KEY))
    for wrong in (-1, "one", True, None):
        with pytest.raises(LockUsageError, match="replicas"):
            UserLock("memory://", replicas=wrong)
