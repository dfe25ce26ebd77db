"""Redis is down, and the policy decides."""

import dataclasses
import time

import pytest
import redis

from tests.support import (
    KEY,
    OTHER,
    PAST_A_LEASE,
    SHORT_LEASE,
    USER,
    is_free,
    throughout,
    until,
    until_queued,
)
from tests.support.actors import Holder, Task, visit
from tests.support.outages import OPEN, busy, out_of_memory, until_healthy
from userlock import (
    Decision,
    LockLost,
    LockTimeout,
    LockUnavailable,
    QueueFull,
    User,
    WouldDeadlock,
)
from userlock._acquisition.table import table
from userlock._stores.redis.transport import breaker


def until_in_table(count):
    until(lambda: sum(map(len, table.get()._locks.copy().values())) == count)


def test_a_closed_port_fails_closed_by_default(down, connect):
    locks = connect(down.url)
    with pytest.raises(LockUnavailable, match="try again") as caught:
        visit(locks)
    assert isinstance(caught.value.__cause__, redis.ConnectionError)
    assert caught.value.user == User(*USER)
    with pytest.raises(LockUnavailable):
        locks.inspect(USER)
    assert visit(locks, None).user is None


def test_a_frozen_server_is_an_outage_and_its_late_grant_is_given_back(own_server, connect):
    locks = connect(own_server.url, redis_timeout=0.2, lease=600)
    before = visit(locks).fence
    own_server.freeze()
    with pytest.raises(LockUnavailable) as caught:
        visit(locks)
    assert isinstance(caught.value.__cause__, redis.TimeoutError)
    own_server.thaw()
    until(lambda: own_server.client.keys("*:gone:*"))
    assert visit(connect(own_server.url), wait=0).fence > before


def test_leaving_a_block_never_raises_for_redis_and_releases_later(server, proxy, connect):
    locks = connect(server.url)
    with connect(proxy.url, redis_timeout=0.5, lease=600).hold(USER) as lease:
        proxy.partitioned = True
    assert not lease.lost
    assert not is_free(locks)
    proxy.partitioned = False
    until(lambda: is_free(locks))


def read_only(server):
    server.client.replicaof("127.0.0.1", server.port)  # of itself, so it never syncs


def without_its_primary(server):
    server.client.config_set("replica-serve-stale-data", "no")
    read_only(server)


def cannot_save(server):
    server.client.config_set("save", "3600 1")
    (server.folder / "dump.rdb").mkdir()
    server.client.bgsave()
    until(lambda: server.client.info("persistence")["rdb_last_bgsave_status"] == "err")


@pytest.mark.parametrize(
    "fault", [out_of_memory, read_only, without_its_primary, busy, cannot_save]
)
def test_a_server_that_cannot_write_is_an_outage(own_server, connect, fault):
    locks = connect(own_server.url, on_unavailable=OPEN, redis_timeout=60)
    assert not visit(locks).degraded
    fault(own_server)
    assert visit(locks).degraded


def test_a_loading_server_is_an_outage(start_server, connect):
    server = start_server("--key-load-delay", 200_000, "--rdbcompression", "no")
    for number in range(30):
        server.client.setrange(f"filler{number}", 2**21, "x")  # it answers after every 2 MB
    server.client.save()
    server.stop()
    server.start(ready=b"Loading RDB")
    with pytest.raises(LockUnavailable) as caught:
        visit(connect(server.url, redis_timeout=60))
    assert isinstance(caught.value.__cause__, redis.BusyLoadingError)


def test_a_cluster_that_is_down_is_an_outage(start_server, connect):
    server = start_server("--cluster-enabled", "yes")
    assert visit(connect(server.url, redis_timeout=60), on_unavailable=OPEN).degraded


def test_out_of_memory_a_held_lock_is_still_renewed_queued_for_and_released(own_server, connect):
    locks = connect(own_server.url, on_unavailable=OPEN)
    with Holder(locks, lease=SHORT_LEASE) as holder:
        out_of_memory(own_server)
        waiter = Task(visit, locks)
        until_queued(locks)
        throughout(PAST_A_LEASE, lambda: holder.lease.locked)
    assert not waiter.result().degraded
    assert not own_server.client.exists(KEY)


def test_the_hook_is_told_and_obeyed(down, connect):
    outages = []
    locks = connect(down.url, on_unavailable=lambda outage: outages.append(outage) or OPEN)
    with locks.hold(USER, label="buy") as lease:
        assert (lease.locked, lease.degraded, lease.lost, lease.fence) == (False, True, False, None)
        assert locks.require(USER) is lease
        assert visit(locks).degraded
    (outage,) = outages
    assert (outage.user, outage.label) == (User(*USER), "buy")
    assert isinstance(outage.error, redis.ConnectionError)
    assert outage.elapsed > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        outage.label = "other"
    with pytest.raises(LockUnavailable):
        visit(locks, on_unavailable=Decision.FAIL_CLOSED)


@pytest.mark.parametrize("hook", [lambda _: 1 / 0, lambda _: True, lambda _: "fail_open"])
def test_a_faulty_hook_closes(down, connect, caplog, hook):
    with pytest.raises(LockUnavailable):
        visit(connect(down.url, on_unavailable=hook))
    assert "failing closed" in caplog.text


def test_retry_closes_when_the_wait_ends(down, connect):
    with pytest.raises(LockUnavailable) as caught:
        visit(connect(down.url, on_unavailable=Decision.RETRY), wait=0.3)
    assert caught.value.waited >= 0.3


def test_retry_succeeds_when_redis_returns(down, connect):
    outages = []
    locks = connect(down.url, on_unavailable=lambda o: outages.append(o) or Decision.RETRY, wait=30)
    request = Task(visit, locks)
    until(lambda: len(outages) > breaker.FAILURES_TO_OPEN)
    down.start()
    assert request.result().fence


def test_contention_is_no_outage(server, connect):
    server.client.set(KEY, "theirs", px=60_000)
    with pytest.raises(LockTimeout):
        visit(connect(server.url, on_unavailable=OPEN), wait=0.05)


@pytest.mark.parametrize("value", ["theirs", "userlock/1\nheld 9999999999999 1 1 aa-01 x {}\n"])
def test_a_caller_that_saw_its_user_held_elsewhere_never_fails_open(own_server, connect, value):
    tries = []
    locks = connect(
        own_server.url, on_unavailable=OPEN, retry_wait=lambda s: tries.append(s) or 0.1
    )
    own_server.client.set(KEY, value, px=60_000)
    waiter = Task(visit, locks, wait=1)
    until(lambda: tries)
    own_server.stop()
    with pytest.raises(LockUnavailable):
        waiter.result()


def test_fail_open_loses_no_update_inside_the_process(down, connect):
    gold = [0]

    def add(locks):
        for _ in range(10):
            with locks.hold(USER, on_unavailable=OPEN, wait=60):
                before = gold[0]
                time.sleep(0.0005)
                gold[0] = before + 1

    for task in [Task(add, connect(down.url)) for _ in range(8)]:
        task.result()
    assert gold == [80]


def test_fail_open_keeps_order_caps_and_deadlock_rules(down, connect):
    locks = connect(down.url, on_unavailable=OPEN, max_waiters=2)
    with Holder(locks):
        with pytest.raises(LockTimeout):
            visit(locks, wait=0.05)
        with locks.hold(OTHER), pytest.raises(WouldDeadlock):
            visit(locks)
        first = Holder(locks)
        until_in_table(2)
        second = Holder(locks)
        until_in_table(3)
        with pytest.raises(QueueFull):
            visit(locks)
    with first:
        assert second.lease is None
    second.entered().leave()


def test_fail_open_waits_for_a_holder_from_before_the_outage_even_once_lost(own_server, connect):
    locks = connect(own_server.url, on_unavailable=OPEN)
    with Holder(locks, lease=SHORT_LEASE) as holder:
        queued_before = Task(visit, locks)
        until_queued(locks)
        own_server.stop()
        until(lambda: holder.lease.lost)
        until_in_table(2)
        with pytest.raises(LockTimeout):
            visit(locks, wait=0.1)
        assert not queued_before.done
    assert queued_before.result().degraded


def test_a_granted_hold_waits_for_one_that_failed_open(down, connect):
    locks = connect(down.url)
    with Holder(locks, on_unavailable=OPEN):
        down.start()
        until_healthy(locks)
        with pytest.raises(LockTimeout):
            visit(locks, wait=0.1)
        assert is_free(locks)
        granted = Holder(locks, lease=SHORT_LEASE)
        throughout(PAST_A_LEASE, lambda: granted.lease is None)
    with granted:
        assert granted.lease.locked


def test_a_hung_handler_that_failed_open_blocks_only_until_max_hold(down, connect):
    locks = connect(down.url, on_unavailable=OPEN)
    with Holder(locks, max_hold=0.2) as hung:
        assert visit(locks).degraded
        with pytest.raises(LockLost, match="max_hold"):
            hung.lease.check()


def test_fail_open_respects_scopes(down, connect):
    locks = connect(down.url, on_unavailable=OPEN, wait=0)
    with Holder(locks, resources={"mail"}), Holder(locks, resources={"bag"}, shared=True):
        assert visit(locks, resources={"bag"}, shared=True).degraded
        for scope in ({}, {"shared": True}, {"resources": {"bag"}}, {"resources": {"mail", "x"}}):
            with pytest.raises(LockTimeout):
                visit(locks, **scope)


@pytest.mark.parametrize("taken_meanwhile", [False, True])
def test_after_waiting_for_its_turn_a_request_asks_redis_again(down, connect, taken_meanwhile):
    locks = connect(down.url, on_unavailable=OPEN)
    with Holder(locks):
        waiter = Task(visit, locks)
        until_in_table(2)
        down.start()
        if taken_meanwhile:
            down.client.set(KEY, "theirs", px=60_000)
    if taken_meanwhile:
        until_queued(locks)
        down.client.delete(KEY)
    assert waiter.result().fence


def test_several_users_pay_for_one_timeout_past_their_deadline(proxy, connect):
    outages = []
    locks = connect(
        proxy.url, redis_timeout=0.2, on_unavailable=lambda o: outages.append(o) or OPEN
    )
    proxy.partitioned = True
    with locks.hold_all(*[("KR", number) for number in range(4)], wait=0.1) as leases:
        assert all(lease.degraded for lease in leases)
    assert [outage.user.id for outage in outages] == ["0", "1", "2", "3"]
    assert len({outage.error for outage in outages}) == 1


def test_a_holder_at_another_spelling_of_the_address_is_held_elsewhere(own_server, connect):
    tries = []
    locks = connect(
        own_server.url, on_unavailable=OPEN, retry_wait=lambda s: tries.append(s) or 0.1
    )
    with Holder(connect(own_server.url.replace("127.0.0.1", "localhost"))):
        waiter = Task(visit, locks, wait=1)
        until(lambda: tries)
        own_server.stop()
        with pytest.raises(LockUnavailable):
            waiter.result()
