"""Which primaries count as new, and what it costs to find out."""

import time
from contextlib import closing

import pytest

from tests.support import (
    KEY,
    USER,
    is_free,
    throughout,
    until,
)
from tests.support.actors import Task, visit
from tests.support.checks import RIGHTS, assert_never_fails_open, url_with_rights
from tests.support.fleets import ClusterFleet
from tests.support.proxy import Proxy
from tests.support.takeovers import ENDLESS, has_grace_ended
from userlock import UserLock
from userlock._acquisition import reclaimer
from userlock._stores.redis.transport import session


def test_which_primaries_cause_a_grace(own_server, connect):
    def grace(**settings):
        return connect(own_server.url, **{"grace": ENDLESS, **settings}).inspect(USER).grace

    assert (grace(), own_server.client.keys()) == (0, [])  # it has been up for a day
    own_server.restart()
    assert (grace(grace=0), own_server.client.keys()) == (0, [])
    until(lambda: not grace(grace=0.05))
    assert grace() == 0  # the first process has set the length, and there is no second grace
    own_server.promote()
    assert ENDLESS / 2 < grace(grace=ENDLESS) < 2 * ENDLESS
    assert grace(grace=1) > ENDLESS / 2


def test_a_promoted_primary_is_new_however_long_it_has_run(own_server, locks):
    own_server.promote()
    assert locks.inspect(USER).grace


def test_a_first_replica_is_no_failover(start_server, connect, kinds, monkeypatch):
    monkeypatch.setattr(session, "GREET_AGAIN_AFTER", 0)
    primary = start_server("--repl-diskless-sync-delay", 0)
    locks = connect(primary.url, on_event=lambda e: kinds.append(e.kind))
    with locks.hold(USER):
        replid = primary.client.info("replication")["master_replid"]
        start_server("--replicaof", *primary.address)
        until(lambda: primary.client.info("replication")["master_replid"] != replid)
        throughout(0.1, lambda: not locks.inspect(USER).grace)
    assert kinds == ["acquired", "released"]


def test_a_name_that_moves_to_an_old_server(own_server, start_server, kinds):
    with closing(Proxy(own_server)) as name:
        with UserLock(name.url, grace=ENDLESS, on_event=lambda e: kinds.append(e.kind)) as locks:
            with locks.hold(USER):
                name.server = start_server()
                name.cut_connections()
                until(lambda: "reclaimed" in kinds or "lost" in kinds)
                assert name.server.client.exists(KEY)


def test_a_promotion_is_noticed_on_a_connection_that_stays_open(own_server, monkeypatch):
    with closing(Proxy(own_server)) as proxy, UserLock(proxy.url, grace=1) as locks:
        monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", 600)
        monkeypatch.setattr(session, "GREET_AGAIN_AFTER", 0.05)
        monkeypatch.setattr(session, "TRUSTED_FOR", 0.05)
        visit(locks)
        own_server.promote(hang_up=False)
        time.sleep(0.05)  # the connection is idle
        assert visit(locks, wait=0).waited >= 0.5
        assert has_grace_ended(own_server)
        until(lambda: proxy.connections == 1 + own_server.listeners())


def test_round_trips_on_a_busy_connection_and_on_an_idle_one(proxy, connect, monkeypatch):
    def trips_of_a_hold():
        before = proxy.round_trips + proxy.greetings
        visit(locks)
        return proxy.round_trips + proxy.greetings - before

    locks = connect(proxy.url)
    monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", 600)
    monkeypatch.setattr(session, "TRUSTED_FOR", 600)
    visit(locks)
    monkeypatch.setattr(session, "GREET_AGAIN_AFTER", 0)
    assert trips_of_a_hold() == 2
    locks._manager().store._servers.multiplexers.for_caller()._session.primary.seen_at -= 601
    assert trips_of_a_hold() == 3


def test_the_watch_costs_the_same_for_many_holds_and_nothing_for_none(own_server, locks):
    with locks.hold_all(*[("KR", number) for number in range(100)]):
        started = time.monotonic()
        until(lambda: own_server.calls("del") >= 3)
        assert own_server.calls("del") <= (time.monotonic() - started) / 0.02 + 10
    throughout(0.05, lambda: is_free(locks))
    watches = own_server.calls("del")
    throughout(0.1, lambda: own_server.calls("del") == watches)


def test_the_documented_rights_are_enough(start_server, connect, kinds):
    server = start_server("--user", "shop", "on", ">x", "resetchannels", *RIGHTS.split())
    url = server.url.replace("//", "//shop:x@")
    with connect(url, grace=ENDLESS, on_event=lambda e: kinds.append(e.kind)).hold(USER):
        server.restart()
        until(lambda: "reclaimed" in kinds)
    assert server.client.acl_log() == []


def test_a_marker_that_may_not_be_read_is_a_wrong_set_up(own_server, connect):
    rights = RIGHTS.replace("~{GlobalUserLock:*", "~{GlobalUserLock:[KU][RS]:*")
    assert_never_fails_open(connect(url_with_rights(own_server, rights)), "ACL")


def test_a_server_that_hides_info_has_no_grace(own_server, connect):
    own_server.restart()
    locks = connect(url_with_rights(own_server, f"{RIGHTS} -info"), grace=ENDLESS)
    assert visit(locks).fence


def test_a_grace_does_not_last_until_a_clock_has_caught_up(own_server, connect):
    own_server.restart()
    assert connect(own_server.url, grace=ENDLESS).inspect(USER).grace
    (marker,) = own_server.client.keys()
    name = own_server.client.get(marker).split()[0]
    own_server.client.set(marker, b"%b %d %d" % (name, 4 * 10**15, 4 * 10**15 + 1000))
    assert Task(visit, connect(own_server.url)).result().fence


@pytest.mark.slow
def test_each_shard_has_its_own_grace(start_fleet, connect, kinds):
    fleet = start_fleet(ClusterFleet, replicas=0)
    locks = connect(fleet.url, grace=ENDLESS, on_event=lambda e: kinds.append(e.kind))
    users = {fleet.owner_of(locks.key(("KR", number))): ("KR", number) for number in range(20)}
    (new, user), *others = users.items()
    # One that knows itself by another port than ours has to be found by trial.
    with closing(Proxy(new)) as proxy:
        remap = {new.address: proxy.address}
        client = fleet.new_client(address_remap=lambda address: remap.get(address, address))
        with client, UserLock(client, grace=ENDLESS) as remapped, locks.hold(user):
            new.restart()
            until(lambda: "reclaimed" in kinds or "lost" in kinds)
            assert kinds == ["acquired", "reclaimed"] and remapped.inspect(user).grace
            assert all(visit(locks, each, wait=0).fence for _, each in others)
            (marker,) = new.client.keys("*:grace")
            # While the marker's slot moves, a process takes the next marker.
            migration = fleet.migration(marker.decode())
            next(migration), next(migration)
            assert connect(fleet.url, grace=ENDLESS).inspect(user).grace
