"""A new primary grants no lock for a while, and holders reclaim theirs meanwhile."""

import time
from contextlib import closing

import pytest

from tests.support import (
    KEY,
    OTHER,
    USER,
    as_another_process,
    is_free,
    throughout,
    until,
    until_queued,
)
from tests.support.actors import Holder, Task, visit
from tests.support.checks import RIGHTS, assert_never_fails_open, url_with_rights
from tests.support.fleets import ClusterFleet
from tests.support.outages import OPEN
from tests.support.proxy import Proxy
from userlock import LockLost, LockTimeout, QueueFull, UserLock
from userlock._acquisition import reclaimer
from userlock._stores.redis import lua
from userlock._stores.redis.transport import session
from userlock.adapter import Rule, Turn

ENDLESS = 600  # a grace that outlasts the test
FENCE_KEY = f"{{{KEY}}}:fence"


@pytest.fixture
def kinds():
    return []


@pytest.fixture
def locks(own_server, connect, kinds):
    return connect(own_server.url, grace=ENDLESS, lease=60, on_event=lambda e: kinds.append(e.kind))


@pytest.fixture
def watch(monkeypatch):
    """Holders notice no new primary until this is called."""
    usual = reclaimer.WATCH_INTERVAL
    monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", 600)
    return lambda: monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", usual)


@pytest.fixture(autouse=True)
def watch_often(monkeypatch):
    monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", 0.02)
    monkeypatch.setattr("userlock._runtime.worker.LONGEST_SLEEP", 0.02)


@pytest.fixture
def graceless(own_server, connect):
    """As a process of 0.2 is."""
    return as_another_process(connect(own_server.url, grace=0, wait=0))


def promote(server, *, hang_up=True):
    """It becomes a new primary, and keeps its data."""
    server.client.replicaof("127.0.0.1", server.port)
    server.client.replicaof("NO", "ONE")
    if hang_up:
        server.client.client_kill_filter(_type="normal", skipme=True)


def test_a_reclaim_keeps_the_fence_and_moves_no_clock(own_server, locks, kinds):
    with locks.hold(USER) as lease:
        acquisition, line = lease._acquisition, own_server.client.get(KEY).split(b" ")
        clocks = (acquisition.entered_at, acquisition.valid_until, acquisition.max_hold_at)
        throughout(0.3, lambda: lease.locked)  # so that a whole new lease would end later
        for count in (1, 2):
            own_server.restart()
            until(lambda count=count: kinds.count("reclaimed") == count)
        again = own_server.client.get(KEY).split(b" ")
        assert lease.locked and again[2:] == line[2:]
        assert int(again[1]) < int(line[1]) + 300
        assert own_server.client.pttl(KEY) / 1000 > acquisition.valid_until - time.monotonic()
        assert clocks == (acquisition.entered_at, acquisition.valid_until, acquisition.max_hold_at)
    assert kinds == ["acquired", "reclaimed", "reclaimed", "released"]
    assert not own_server.client.exists(KEY)


def test_holders_of_different_scopes_all_reclaim_in_any_order(own_server, locks, kinds, connect):
    """The later holder comes back first, and its fence is none that this primary has issued."""
    with closing(Proxy(own_server)) as proxy, UserLock(proxy.url, grace=ENDLESS) as slow:
        with Holder(slow, shared=True, label="1") as first, Holder(locks, shared=True, label="2"):
            proxy.hangs_up_on = (b"\r\n",)
            own_server.restart()
            until(lambda: "reclaimed" in kinds)
            proxy.hangs_up_on = ()
            until(lambda: first.lease.lost or len(locks.inspect(USER).holders) == 2)
            assert [each.label for each in locks.inspect(USER).holders] == ["1", "2"]


def test_another_spelling_is_reclaimed_and_reports_nothing(own_server, locks, kinds):
    with locks.hold(("KR", "022")) as lease:
        own_server.restart()
        until(
            lambda: own_server.client.exists("GlobalUserLock:KR:22", "GlobalUserLock:KR:022") == 2
        )
        until(lambda: "reclaimed" in kinds)
    assert (lease.lost, kinds) == (False, ["acquired", "reclaimed", "released"])


def test_a_renewal_that_meets_the_new_primary_first_loses_nothing(own_server, locks, kinds, watch):
    with locks.hold(USER, lease=60) as lease:
        own_server.restart()
        lease._acquisition.postpone(0)
        until(lambda: own_server.calls("eval") > 1)  # the marker's script, and the renewal's
        throughout(0.05, lambda: lease.locked)
        watch()
        until(lambda: "reclaimed" in kinds)


def test_a_reclaim_waits_for_no_replica(start_server, connect):
    primary = start_server("--repl-diskless-sync-delay", 0)
    replica = start_server("--replicaof", *primary.address)
    until(lambda: primary.client.info("replication").get("slave0", {}).get("state") == "online")
    locks = connect(primary.url, replicas=1, grace=ENDLESS, on_unavailable="retry", lease=600)
    with locks.hold(USER, max_hold=None) as lease:
        replica.stop()
        primary.restart()
        until(lambda: primary.client.exists(KEY))
        assert lease.locked and primary.calls("wait") == 0


def test_the_next_fence_is_greater_though_the_new_clock_is_behind(own_server, locks, graceless):
    own_server.client.set(FENCE_KEY, 4 * 10**15, px=60_000)
    with locks.hold(USER) as lease:
        own_server.restart()
        until(lambda: own_server.client.exists(KEY))
    assert visit(graceless).fence > lease.fence > 4 * 10**15


@pytest.mark.parametrize("rival", ["stays", "has gone", "has gone, by a clock that is behind"])
def test_a_reclaim_yields_to_a_process_that_knows_no_grace(
    own_server, locks, graceless, watch, rival
):
    if "clock" in rival:
        own_server.client.set(FENCE_KEY, 4 * 10**15, px=60_000)
    with Holder(locks) as holder:
        own_server.restart()
        if "clock" in rival:
            assert locks.inspect(USER).grace
        with graceless.hold(USER) as theirs:
            if rival == "stays":
                own_server.client.delete(FENCE_KEY)  # so that only the conflict can decide
            else:
                theirs.release()
            watch()
            until(lambda: holder.lease.lost)
        with pytest.raises(LockLost, match="could not be reclaimed"):
            holder.lease.check()
        assert not theirs.lost and is_free(locks)


@pytest.mark.parametrize("notices", ["while it holds", "at its release"])
def test_a_holder_replaces_its_predecessor_on_a_replica_that_lagged(
    own_server, locks, kinds, watch, notices
):
    with Holder(locks, resources={"mail"}, label="bystander") as bystander:
        with Holder(locks, resources={"bag"}):
            lagging = {key: own_server.client.get(key) for key in (KEY, FENCE_KEY)}
        with locks.hold(USER, resources={"bag"}, label="next") as lease:
            own_server.stop()
            own_server.start()
            for key, value in lagging.items():
                own_server.client.set(key, value, px=60_000)
            if notices == "while it holds":
                watch()
                until(lambda: kinds.count("reclaimed") == 2 or "lost" in kinds)
                assert [each.label for each in locks.inspect(USER).holders] == ["bystander", "next"]
        assert [each.label for each in locks.inspect(USER).holders] == ["bystander"]
    assert not lease.lost and not bystander.lease.lost


def test_a_holder_that_comes_after_the_grace_has_lost(own_server, connect, watch):
    locks = connect(own_server.url, grace=0.05)
    with locks.hold(USER) as lease:
        own_server.restart()
        until(lambda: not locks.inspect(USER).grace)
        watch()
        until(lambda: lease.lost)
        assert not own_server.client.exists(KEY)


def test_a_lease_that_has_ended_is_not_reclaimed(own_server, locks):
    with locks.hold(USER, lease=0.1) as lease:
        own_server.stop()
        until(lambda: lease.lost)
        own_server.start()
        throughout(0.1, lambda: lease.lost and not own_server.client.exists(KEY))


def test_a_release_that_overtakes_its_reclaim_leaves_no_lock(own_server, watch):
    with closing(Proxy(own_server)) as proxy:
        with UserLock(proxy.url, grace=ENDLESS, redis_timeout=30) as locks:
            with locks.hold(USER) as lease:
                own_server.restart()
                own_server.client.script_load(lua.RECLAIM.source)
                proxy.delay_request(hang_up=False, containing=lua.RECLAIM.sha)
                watch()
                until(lambda: proxy.delayed)
            proxy.deliver()
            assert (own_server.client.exists(KEY), lease.lost) == (0, False)
            proxy.cut_connections()


def test_a_reclaim_whose_reply_is_lost_is_reported_once(own_server, kinds, watch):
    with closing(Proxy(own_server)) as proxy:
        with UserLock(proxy.url, grace=ENDLESS, on_event=lambda e: kinds.append(e.kind)) as locks:
            with locks.hold(USER):
                own_server.restart()
                own_server.client.script_load(lua.RECLAIM.source)
                proxy.drop_reply()
                watch()
                until(lambda: "reclaimed" in kinds)
                assert len(locks.inspect(USER).holders) == 1
    assert kinds == ["acquired", "reclaimed", "released"]


def test_a_release_hands_over_to_nobody_during_the_grace(own_server, locks, connect, watch):
    """The second shared holder has yet to reclaim, so the waiter would run beside it."""
    with Holder(locks, shared=True) as first, Holder(locks, shared=True) as second:
        own_server.restart()
        waiting = as_another_process(connect(own_server.url))
        waiter = Task(visit, waiting)
        until_queued(locks)
        first.leave()
        assert locks.inspect(USER).holders == []
        watch()
        until(lambda: second.lease.lost or locks.inspect(USER).holders)
        assert (first.lease.lost, second.lease.lost, waiter.done) == (False, False, False)
        waiting.close()


def test_a_waiter_does_not_enter_on_an_offer_during_the_grace(own_server, locks, graceless):
    own_server.restart()
    with Holder(graceless):
        waiter = Task(visit, locks)
        until_queued(locks)
    until(lambda: locks.inspect(USER).holders)  # a reservation
    throughout(0.15, lambda: not waiter.done)
    locks.close()


def test_a_waiter_whose_place_outlives_a_promotion_hears_of_the_grace(
    own_server, locks, graceless, monkeypatch
):
    monkeypatch.setattr("userlock._stores.redis.keep_alives.interval", lambda: 0.05)
    with Holder(graceless):
        waiter = Task(visit, locks, wait=60, on_unavailable="retry")
        until_queued(locks)
        (kept,) = locks._manager().store._keep_alives.places.values()
        promote(own_server)
        until(lambda: kept.is_asking)
    throughout(0.1, lambda: not waiter.done)
    locks.close()


def test_requests_queue_in_order_and_the_grace_is_no_part_of_their_wait(own_server, connect):
    locks, entered = connect(own_server.url, grace=1, on_unavailable=OPEN), []

    def request(number):
        with locks.hold(USER, wait=0.9) as lease:
            entered.append((number, lease.locked, locks.inspect(USER).grace < 0.02))

    own_server.restart()
    impatient = [Task(visit, locks, OTHER, wait=0), Task(visit, locks, ("US", 1), max_waiters=0)]
    requests = []
    for number in range(3):
        requests.append(Task(request, number))
        until(lambda: len(locks.inspect(USER).waiters) == len(requests) or entered)
    for each in requests:
        each.result()
    assert entered == [(number, True, True) for number in range(3)]
    assert all(each.result().fence for each in impatient)


def test_after_the_grace_a_request_waits_only_as_it_would_have(own_server, connect, graceless):
    locks = connect(own_server.url, grace=0.3)
    own_server.restart()
    with Holder(graceless), Holder(graceless, OTHER):
        capped = Task(visit, locks, OTHER, max_waiters=0, wait=60)
        with pytest.raises(LockTimeout):
            visit(locks, wait=0)
        assert locks.inspect(USER).grace < 0.02
        with pytest.raises(QueueFull):
            capped.result()


def test_a_nested_hold_out_of_order_waits_for_the_grace(own_server, connect):
    locks = connect(own_server.url, grace=0.2)
    with locks.hold(OTHER):
        promote(own_server)
        assert visit(locks, USER).fence


@pytest.mark.parametrize("cap", [0, 1, 2])
def test_max_waiters_applies(own_server, locks, cap):
    own_server.restart()
    waiters = [Task(visit, locks, max_waiters=cap) for _ in range(max(cap, 1))]
    until_queued(locks, len(waiters))
    with pytest.raises(QueueFull):
        visit(locks, max_waiters=cap)
    locks.close()


def test_a_requests_own_limit_includes_the_grace(own_server, locks):
    own_server.restart()
    with pytest.raises(LockTimeout, match="Redis server is new"), Turn() as turn:
        turn.take(locks, Rule("buy"), user=lambda: USER, within=0.05)
    assert is_free(locks)


def test_an_observer_runs_at_once(own_server, connect):
    events = []
    locks = connect(own_server.url, grace=ENDLESS, mode="observe", on_event=events.append)
    own_server.restart()
    with locks.hold(USER) as lease:
        assert not lease.locked and own_server.calls("pexpire") == 0 and is_free(locks)
    assert [event.kind for event in events] == ["skipped"]


def test_a_request_that_has_seen_a_grace_does_not_fail_open(own_server, locks, monkeypatch):
    monkeypatch.setattr("userlock._stores.redis.store.interval", lambda: 0.02)
    own_server.restart()
    waiter = Task(visit, locks, on_unavailable=OPEN)
    until_queued(locks)
    own_server.stop()
    throughout(0.15, lambda: not waiter.done)
    locks.close()


def test_which_primaries_cause_a_grace(own_server, connect):
    def grace(**settings):
        return connect(own_server.url, **{"grace": ENDLESS, **settings}).inspect(USER).grace

    assert (grace(), own_server.client.keys()) == (0, [])  # it has been up for a day
    own_server.restart()
    assert (grace(grace=0), own_server.client.keys()) == (0, [])
    until(lambda: not grace(grace=0.05))
    assert grace() == 0  # the first process has set the length, and there is no second grace
    promote(own_server)
    assert ENDLESS / 2 < grace(grace=ENDLESS) < 2 * ENDLESS
    assert grace(grace=1) > ENDLESS / 2


def test_a_promoted_primary_is_new_however_long_it_has_run(own_server, locks):
    promote(own_server)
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
    with closing(Proxy(own_server)) as proxy, UserLock(proxy.url, grace=0.1) as locks:
        monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", 600)
        monkeypatch.setattr(session, "GREET_AGAIN_AFTER", 0.05)
        monkeypatch.setattr(session, "TRUSTED_FOR", 0.05)
        visit(locks)
        promote(own_server, hang_up=False)
        time.sleep(0.05)  # the connection is idle
        assert visit(locks, wait=0).waited >= 0.1
        assert proxy.connections == 1 + own_server.listeners()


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
    server = start_server("--user", "shop", "on", ">x", *RIGHTS.split())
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
