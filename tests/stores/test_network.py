"""Replies that are lost, commands that come twice or late, and servers that forget."""

import time

import pytest
import redis

from tests.support import (
    KEY,
    PAST_A_LEASE,
    SHORT_LEASE,
    USER,
    is_free,
    throughout,
    until,
    until_queued,
)
from tests.support.actors import Holder, Task, visit
from userlock import Decision, LockLost, LockTimeout, LockUnavailable


@pytest.fixture
def direct(server, connect):
    return connect(server.url)


@pytest.fixture
def flaky(proxy, connect):
    return connect(proxy.url, lease=600)


def test_a_dropped_grant_is_asked_for_again_with_the_same_token(proxy, flaky, direct):
    proxy.drop_reply()
    with flaky.hold(USER, wait=0) as lease:
        assert lease.locked
        assert len(direct.inspect(USER).holders) == 1
    assert is_free(direct)


def test_a_dropped_reply_costs_a_waiter_no_second_place(proxy, flaky, direct):
    with Holder(direct):
        proxy.drop_reply()
        waiter = Task(visit, flaky, max_waiters=1)
        until(lambda: proxy.round_trips >= 2)
        throughout(0.1, lambda: len(direct.inspect(USER).waiters) == 1)
    assert waiter.result().fence


def test_a_resent_release_that_finds_nothing_is_no_loss(proxy, flaky, direct, caplog):
    with flaky.hold(USER) as lease:
        following = Holder(direct)
        until_queued(direct)
        proxy.drop_reply()
    following.entered().leave()
    assert not lease.lost
    assert not following.lease.lost
    assert caplog.records == []


def test_a_release_resent_to_a_restarted_server_finds_the_loss(own_server, connect):
    with connect(own_server.url, grace=0).hold(USER) as lease:
        own_server.restart()
    assert lease.lost


def test_a_connection_is_retried_only_once(proxy, flaky, direct):
    proxy.drop_reply()
    proxy.drop_reply()
    with pytest.raises(LockUnavailable):
        visit(flaky)
    until(lambda: is_free(direct))


def test_a_grant_whose_reply_never_comes_is_given_back_while_failing_open(proxy, connect, direct):
    proxy.drop_reply(hang_up=False)
    proxy.drop_reply(hang_up=False)
    locks = connect(proxy.url, redis_timeout=0.2, lease=600, on_unavailable=Decision.FAIL_OPEN)
    with locks.hold(USER) as lease:
        assert lease.degraded
        until(lambda: is_free(direct))


def test_a_dropped_renewal_is_tried_again(proxy, connect):
    with connect(proxy.url, redis_timeout=0.5).hold(USER, lease=2.4) as lease:
        proxy.drop_reply(hang_up=False)
        throughout(2.8, lambda: lease.locked)


def test_an_acquire_that_arrives_after_its_cancellation_takes_nothing(proxy, server, connect):
    proxy.delay_request(hang_up=False)
    proxy.delay_request(hang_up=False)
    with pytest.raises(LockUnavailable):
        visit(connect(proxy.url, redis_timeout=0.2))
    (tombstone,) = until(lambda: server.client.keys(f"{{{KEY}}}:gone:*"))
    proxy.deliver()
    assert not server.client.exists(KEY)
    assert 0 < server.client.ttl(tombstone) <= 30


def test_a_copy_that_arrives_after_the_release_takes_nothing(proxy, flaky, direct):
    proxy.delay_request()
    assert visit(flaky).fence
    proxy.deliver()
    assert is_free(direct)


def test_a_copy_that_arrives_after_a_timeout_takes_nothing(proxy, flaky, direct):
    with Holder(direct):
        proxy.delay_request()
        with pytest.raises(LockTimeout):
            visit(flaky, wait=0)
    proxy.deliver()
    assert is_free(direct)


def test_a_late_copy_cannot_hide_a_loss(proxy, server, flaky, direct):
    proxy.delay_request()
    with flaky.hold(USER, lease=1.5) as lease:
        server.client.delete(KEY)
        Task(visit, direct).result()
        proxy.deliver()
        until(lambda: lease.lost)
    assert is_free(direct)


def test_a_healthy_hold_leaves_no_tombstone(server, direct):
    with Holder(direct), pytest.raises(LockTimeout):
        visit(direct, wait=0.02)
    assert server.client.keys() == [f"{{{KEY}}}:fence".encode()]


def test_a_partitioned_holder_knows_before_anyone_else_enters(proxy, connect, direct):
    # Its renewal hangs for longer than the lease, so only its own clock can tell it.
    with Holder(connect(proxy.url, redis_timeout=2 * SHORT_LEASE), lease=SHORT_LEASE) as cut_off:
        throughout(SHORT_LEASE / 2, lambda: cut_off.lease.locked)
        proxy.partitioned = True
        with direct.hold(USER) as following:
            assert cut_off.lease.lost
            proxy.partitioned = False
            cut_off.leave()
            with pytest.raises(LockLost, match="renewed in time"):
                cut_off.lease.check()
        assert following.fence > cut_off.lease.fence
        assert not following.lost


def test_a_lease_is_counted_from_before_the_request(own_server, connect):
    locks = connect(own_server.url, redis_timeout=30, max_hold=3, wait=0)
    visit(locks)
    own_server.freeze()
    holder = Holder(locks)
    throughout(0.5, lambda: holder.lease is None)
    thawed_at = time.monotonic()
    own_server.thaw()
    with holder:
        assert holder.lease._acquisition.valid_until < thawed_at + 3 - 0.25


def test_a_renewal_confirmed_too_late_revives_nothing(own_server, connect):
    with connect(own_server.url, redis_timeout=30).hold(USER, lease=0.6) as lease:
        record = own_server.client.get(KEY).split(b" ")
        record[1] = b"9999999999999"  # as if the server's clock ran slow
        own_server.client.set(KEY, b" ".join(record), px=60_000)
        own_server.freeze()
        until(lambda: time.monotonic() > lease._acquisition.valid_until)
        own_server.thaw()
        throughout(0.3, lambda: own_server.client.exists(KEY))
        assert lease.lost


def test_a_script_flush_goes_unnoticed(own_server, connect):
    locks = connect(own_server.url)
    with Holder(locks, lease=SHORT_LEASE) as holder:
        waiter = Task(visit, locks)
        until_queued(locks)
        throughout(PAST_A_LEASE, lambda: own_server.client.script_flush() and holder.lease.locked)
    assert waiter.result().fence
    assert not holder.lease.lost


def test_without_a_grace_a_restart_loses_holders_and_waiters_go_on(own_server, connect):
    locks = connect(own_server.url, on_unavailable=Decision.RETRY, wait=30, grace=0)
    with Holder(locks, lease=3) as holder:
        waiter = Task(visit, locks)
        until_queued(locks)
        own_server.stop()
        own_server.start()
        assert waiter.result().fence > holder.lease.fence
        until(lambda: holder.lease.lost)


def test_an_idle_connection_that_broke_is_no_outage(own_server, connect):
    locks = connect(own_server.url)
    visit(locks)
    own_server.stop()
    own_server.start()
    assert visit(locks, wait=0).fence


def test_a_late_copy_cannot_shorten_a_lease(proxy, server, flaky):
    proxy.delay_request()
    with flaky.hold(USER, lease=60):
        record = server.client.get(KEY).split(b" ")
        record[1] = b"9999999999999"  # as a renewal would, only more so
        server.client.set(KEY, b" ".join(record), px=60_000)
        proxy.deliver()
        assert server.client.get(KEY) == b" ".join(record)


def test_the_handlers_own_redis_error_is_not_taken_for_the_locks(proxy, server, flaky, direct):
    impatient = server.new_client(socket_timeout=0.01)
    with pytest.raises(redis.TimeoutError) as caught, flaky.hold(USER):
        proxy.cut_connections()
        impatient.blpop("nothing", 5)
    assert caught.value.__context__ is not None
    assert is_free(direct)
