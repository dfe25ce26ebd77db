"""Sentinel. The contract suite runs on it too, with `--store sentinel`."""

import re

import pytest
import redis

from tests.support import KEY, OTHER, USER, is_free, throughout, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.checks import assert_never_fails_open, assert_works
from tests.support.fleets import (
    SERVICE,
    SentinelFleet,
    cut_replication,
    endpoints_of,
    role_of,
    until_replicated,
)
from tests.support.manual import REDIS
from userlock import Decision, LockTimeout, LockUnavailable, LockUsageError


@pytest.fixture
def fleet(start_fleet):
    return start_fleet(SentinelFleet)


def test_a_client_and_a_url_have_one_owner(shared_sentinel, connect):
    by_client = connect(shared_sentinel.new_client(decode_responses=True, protocol=3, db=2))
    assert_works(by_client)
    with by_client.hold(USER) as lease:
        assert connect(shared_sentinel.url.upper().replace("LOCKS", "locks/2")).current() is lease
        assert connect(shared_sentinel.url).current() is None


def test_two_services_of_one_name_are_strangers(shared_sentinel, fleet, connect):
    with connect(shared_sentinel.url).hold(USER), connect(fleet.url).hold(USER):
        assert fleet.primary().client.exists(KEY)


def test_holders_and_waiters_leave_a_replaced_primary_that_still_takes_writes(fleet, connect):
    locks, old = connect(fleet.url, wait=30), fleet.primary()
    with Holder(locks, lease=2) as holder:
        waiters = []
        for count in (1, 2):
            waiters.append(Task(visit, locks))
            until_queued(locks, count)
        new = fleet.fail_over()
        until(new.listeners)
        throughout(2.2, lambda: holder.lease.locked and new.client.exists(KEY))
        with locks.hold(OTHER):
            assert new.client.exists(locks.key(OTHER))
            assert (role_of(old), old.client.exists(locks.key(OTHER))) == ("master", 0)
    assert holder.lease.fence < waiters[0].result().fence < waiters[1].result().fence
    assert not holder.lease.lost


def test_after_a_quiet_spell_the_first_hold_goes_to_the_new_primary(fleet, connect, monkeypatch):
    monkeypatch.setattr("userlock._stores.redis.transport.discovery.LINGER", 0)
    monkeypatch.setattr("userlock._stores.redis.transport.discovery.STALE_AFTER", 0)
    locks = connect(fleet.url)
    visit(locks)
    new = fleet.fail_over()
    with locks.hold(USER):
        assert new.client.exists(KEY)


def test_a_dead_primary_is_an_outage_until_it_is_replaced(start_fleet, connect):
    fleet = start_fleet(SentinelFleet, down_after=1000)
    locks = connect(fleet.new_client(), on_unavailable=Decision.FAIL_OPEN, wait=60)
    with Holder(locks, lease=60) as holder:
        until_replicated(fleet.primary())
        fleet.primary().stop()
        assert all(visit(locks, OTHER).degraded for _ in range(6))
        assert visit(locks, OTHER, on_unavailable=Decision.RETRY).fence
        with pytest.raises(LockTimeout):
            visit(connect(fleet.url), wait=0)
    assert not holder.lease.lost
    assert is_free(locks)


def test_without_a_grace_a_holder_whose_grant_was_not_replicated_is_told(fleet, connect):
    locks, old = connect(fleet.url, grace=0), fleet.primary()
    cut_replication(old)
    with locks.hold(USER) as forgotten:
        fleet.fail_over()
        old.stop()  # the release is sent into a dead connection first
        assert Task(visit, connect(fleet.url, grace=0), wait=0).result().fence > forgotten.fence
    assert forgotten.lost


def test_a_frozen_sentinel_is_passed_over(start_fleet, connect):
    fleet = start_fleet(SentinelFleet, sentinels=2)
    fleet.sentinels[0].freeze()
    assert visit(connect(fleet.url), wait=0).fence


def test_without_sentinels_the_last_known_primary_serves(fleet, connect, caplog):
    locks = connect(fleet.url)
    visit(locks)
    fleet.sentinels[0].stop()
    until(lambda: "a failover would go unnoticed" in caplog.text)
    assert visit(locks).fence
    with pytest.raises(LockUnavailable):
        visit(connect(fleet.url))
    assert visit(connect(fleet.url), on_unavailable=Decision.FAIL_OPEN).degraded


def test_a_sentinel_that_is_behind_the_times_is_not_believed(start_fleet, connect):
    fleet = start_fleet(SentinelFleet, sentinels=2)
    stale, informed = fleet.sentinels
    for server in fleet.servers:  # sentinels tell each other through these, and directly
        server.client.execute_command("ACL", "SETUSER", "default", "-publish")
    stale.client.execute_command("ACL", "SETUSER", "default", "-publish")
    new = fleet.fail_over()
    for order in ([stale, informed], [informed, stale]):
        locks = connect(f"redis+sentinel://{endpoints_of(order)}/{SERVICE}")
        throughout(0.5, lambda locks=locks: is_held_on(new, locks))
    informed.stop()
    throughout(0.5, lambda: is_held_on(new, locks))


def is_held_on(server, locks):
    with locks.hold(USER):
        return server.client.exists(KEY)


def test_sentinels_and_servers_have_passwords_of_their_own(fleet, connect):
    fleet.primary().client.execute_command("ACL", "SETUSER", "shop", "on", ">data", "~*", "+@all")
    fleet.sentinels[0].client.execute_command("ACL", "SETUSER", "default", ">watch")
    url = fleet.url.replace("//", "//shop:data@")
    assert visit(connect(f"{url}?sentinel_password=watch")).fence
    assert visit(connect(fleet.new_client(sentinel_kwargs={"password": "watch"}))).fence
    assert_never_fails_open(connect(f"{url}?sentinel_password=hunter2"), "password")
    assert "data" not in repr(connect(url))


def test_the_documented_rights_on_a_sentinel_are_enough(fleet, connect):
    (rights,) = re.findall(r"On a sentinel, the lock needs `(.*)`", REDIS.read_text())
    fleet.sentinels[0].client.execute_command("ACL", "SETUSER", "shop", "on", ">x", *rights.split())
    assert visit(connect(f"{fleet.url}?sentinel_username=shop&sentinel_password=x")).fence


def test_wrong_set_ups(shared_sentinel, connect):
    assert_never_fails_open(connect(f"{shared_sentinel.url}-typo"), "No such master")
    with pytest.raises(LockUnavailable, match="too few others"):
        visit(connect(shared_sentinel.new_client(min_other_sentinels=2)))
    with pytest.raises(LockUsageError, match="master_for"):
        connect(redis.Sentinel([shared_sentinel.sentinels[0].address]).slave_for(SERVICE))


def test_silent_sentinels_at_the_head_of_the_list(shared_sentinel, start_server, connect):
    silent = [start_server() for _ in range(3)]
    for each in silent:
        each.freeze()
    url = shared_sentinel.url.replace("//", "//" + "".join(f"{s.endpoint}," for s in silent))
    assert visit(connect(url), wait=0).fence
