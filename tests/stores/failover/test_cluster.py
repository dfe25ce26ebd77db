"""Cluster. The contract suite runs on it too, with `--store cluster`."""

import time
from contextlib import closing

import pytest
import redis

from tests.support import (
    KEY,
    PAST_A_LEASE,
    SHORT_LEASE,
    USER,
    as_another_process,
    is_free,
    throughout,
    until,
    until_queued,
)
from tests.support.actors import Holder, Task, visit
from tests.support.checks import RIGHTS, assert_never_fails_open, assert_works, url_with_rights
from tests.support.fleets import ClusterFleet, cluster, role_of, until_replicated
from tests.support.proxy import Proxy
from userlock import Decision, LockTimeout, LockUnavailable, LockUsageError


@pytest.fixture
def fleet(shared_cluster):
    for server in shared_cluster.servers:
        server.client.flushall()
    return shared_cluster


def a_user_on_each_shard(fleet, locks):
    users = {fleet.owner_of(locks.key(("KR", number))): ("KR", number) for number in range(20)}
    assert len(users) == 3
    return users


def test_a_client_and_a_url_have_one_owner(fleet, connect):
    with fleet.new_client(decode_responses=True, protocol=3) as client:
        by_client = connect(client)
    assert_works(by_client)
    with by_client.hold(USER) as lease:
        assert connect(fleet.url).current() is lease


def test_a_clients_address_remap_is_used(fleet, connect):
    owner = fleet.owner_of(KEY)
    proxy = Proxy(owner)

    def remap(address):
        return proxy.address if address == owner.address else address

    with fleet.new_client(address_remap=remap) as client, connect(client) as locks:
        visit(locks)
        before = proxy.round_trips
        visit(locks)
    proxy.close()
    assert proxy.round_trips == before + 2


def test_hold_all_spans_shards_and_one_subscription_hears_them_all(fleet, connect, monkeypatch):
    monkeypatch.setattr("userlock._stores.base.PLACE_TTL", 600)
    monkeypatch.setattr("userlock._stores.base.KEEP_ALIVE", 600)
    locks = connect(fleet.url, lease=600, wait=100)
    users = a_user_on_each_shard(fleet, locks)
    with as_another_process(connect(fleet.url, lease=600)).hold_all(*users.values()):
        assert all(shard.client.exists(locks.key(user)) for shard, user in users.items())
        waiters = [Task(visit, locks, user) for user in users.values()]
        until(lambda: sum(server.listeners() for server in fleet.servers) == 1)
        for user in users.values():
            until_queued(locks, user=user)
        throughout(0.2, lambda: not any(waiter.done for waiter in waiters))
    assert all(waiter.result().fence for waiter in waiters)


def test_one_sick_shard_trips_only_its_own_breaker_and_delays_no_renewal(
    start_fleet, connect, monkeypatch
):
    fleet = start_fleet(ClusterFleet, replicas=0)
    monkeypatch.setattr("userlock._stores.redis.transport.breaker.FAILURES_TO_OPEN", 1)
    locks = connect(fleet.url, on_unavailable=Decision.FAIL_OPEN)
    (sick, patient), (_, healthy), (_, newcomer) = a_user_on_each_shard(fleet, locks).items()
    holder = Holder(locks, healthy, lease=SHORT_LEASE)
    with holder, Holder(locks, patient, lease=SHORT_LEASE):
        sick.freeze()
        burst = [Task(visit, locks, patient, wait=0, resources={n}) for n in range(6)]
        throughout(2 * SHORT_LEASE, lambda: holder.lease.locked and visit(locks, newcomer).fence)
        until(lambda: all(each.done for each in burst))
        assert locks._manager().store._servers._nodes[sick.address].breaker.is_open()
        assert visit(locks, newcomer).fence
        sick.thaw()
    until(lambda: not visit(locks, patient).degraded)


def test_a_slot_that_is_moving_keeps_its_holder_and_its_queue(fleet, connect):
    for server in fleet.servers:
        url_with_rights(server, RIGHTS)
    url = fleet.url.replace("//", "//shop:hunter2@")
    locks = connect(url, on_unavailable=Decision.FAIL_OPEN, wait=30)
    with Holder(locks, lease=SHORT_LEASE) as holder:
        waiters = []
        for count in (1, 2):
            waiters.append(Task(visit, locks))
            until_queued(locks, count)
        for _ in fleet.migration(KEY):
            throughout(PAST_A_LEASE, lambda: holder.lease.locked)
            with pytest.raises(LockUnavailable, match="slot"):  # no outage, so it can't fail open
                visit(locks, wait=0)
        until_queued(locks, 2)
    assert holder.lease.fence < waiters[0].result().fence < waiters[1].result().fence
    assert not holder.lease.lost


@pytest.mark.parametrize("pauses", [1, 2], ids=["opened", "emptied"])
def test_a_lock_is_released_and_a_loss_is_found_while_the_slot_moves(fleet, connect, pauses):
    locks, migration = connect(fleet.url), fleet.migration(KEY)
    with Holder(locks, resources={"bag"}) as evicted, locks.hold(USER, resources={"mail"}) as kept:
        assert locks._manager().store.evict(KEY, locks.inspect(USER).holders[0].id)
        for _ in range(pauses):
            next(migration)
    locks.close()  # so that nothing is left to the background
    list(migration)
    assert (evicted.lease.lost, kept.lost, is_free(connect(fleet.url))) == (True, False, True)


def test_a_seed_that_knows_no_slot_is_passed_over(fleet, start_server, connect):
    newcomer = start_server("--cluster-enabled", "yes")
    assert visit(connect(fleet.url.replace("//", f"//{newcomer.endpoint},"))).fence


def test_slots_move_under_load_and_no_update_is_lost(fleet, connect):
    gold, stopped = [0], []

    def add(locks):
        count = 0
        while not stopped:
            with locks.hold(USER, wait=60) as lease:
                before = gold[0]
                time.sleep(0.001)
                gold[0] = before + 1
            assert not lease.lost
            count += 1
        return count

    adders = [Task(add, connect(fleet.url)) for _ in range(4)]
    for _ in range(6):
        list(fleet.migration(KEY))
        until(lambda since=gold[0]: gold[0] > since + 5)
    stopped.append(True)
    assert sum(adder.result() for adder in adders) == gold[0]


def test_it_follows_a_planned_failover_and_then_a_dead_primary(start_fleet, connect):
    fleet = start_fleet(ClusterFleet, node_timeout=1500)
    locks, idle = connect(fleet.url, wait=60), connect(fleet.url)
    first = fleet.owner_of(KEY)
    second = fleet.replica_of(first)
    with Holder(locks, lease=60) as holder:
        cluster(second, "FAILOVER")
        until(lambda: role_of(first) == "slave" and fleet.is_whole())
        with pytest.raises(LockTimeout):
            visit(idle, wait=0)
        waiter = Task(visit, locks, on_unavailable=Decision.RETRY)
        until_queued(locks)

        until_replicated(second)
        second.stop()
        with pytest.raises(LockUnavailable):
            visit(locks)
        survivors = [server for server in fleet.servers if server is not second]
        until(lambda: all(fleet.owner_of(KEY, each) is first for each in survivors))
        with pytest.raises(LockTimeout):  # and no outage, though it last spoke to the dead one
            visit(idle, wait=0)
    assert waiter.result().fence > holder.lease.fence
    assert not holder.lease.lost
    assert is_free(locks)


def test_wrong_set_ups(fleet, server, connect):
    stranger = next(each for each in fleet.servers if each is not fleet.owner_of(KEY))
    with pytest.raises(LockUsageError, match=r"redis\+cluster://"):
        visit(connect(stranger.url))
    assert_never_fails_open(connect(f"redis+cluster://{server.endpoint}"), "cluster support")
    assert_never_fails_open(connect(f"{fleet.url}/1"), "SELECT|DB index")


def test_a_cluster_without_slots_or_without_servers_is_an_outage(start_server, connect):
    server = start_server("--cluster-enabled", "yes")
    locks = connect(f"redis+cluster://{server.endpoint}", on_unavailable=Decision.FAIL_OPEN)
    assert visit(locks).degraded
    server.stop()
    assert visit(locks).degraded


def test_silent_seeds_at_the_head_of_the_list(fleet, start_server, connect):
    silent = [start_server() for _ in range(4)]
    for each in silent:
        each.freeze()
    url = fleet.url.replace("//", "//" + "".join(f"{each.endpoint}," for each in silent))
    assert visit(connect(url), wait=0).fence


@pytest.mark.parametrize("dynamic", [True, False])
def test_a_clients_seed_name_outlives_the_addresses_of_its_nodes(fleet, connect, dynamic):
    with closing(Proxy(fleet.servers[0])) as name:
        client = redis.RedisCluster(*name.address, dynamic_startup_nodes=dynamic)
        if dynamic and not hasattr(client, "startup_nodes"):
            pytest.skip("this redis-py forgets the name")
        with client, connect(client) as locks:
            assert visit(locks).fence
            seeds = locks._manager().store._servers._discovery._seeds
            assert name.address in [seed.address for seed in seeds]


@pytest.mark.parametrize("grace", [0, 2])
def test_a_cluster_that_is_down_but_allows_reads_is_an_outage(start_server, connect, grace):
    node = start_server("--cluster-enabled", "yes", "--cluster-allow-reads-when-down", "yes")
    cluster(node, "ADDSLOTS", *range(1, 16384))  # without the first slot, it stays down
    locks = connect(f"redis+cluster://{node.endpoint}", grace=grace)
    with pytest.raises(LockUnavailable, match="is down"):
        visit(locks)
    assert visit(locks, on_unavailable=Decision.FAIL_OPEN).degraded
