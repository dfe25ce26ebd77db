"""Holders get their locks back from a new primary."""

import time
from contextlib import closing

import pytest
from sqlalchemy import create_engine, text

from tests.support import (
    KEY,
    USER,
    is_free,
    throughout,
    until,
)
from tests.support.actors import Holder, Task, visit
from tests.support.proxy import Proxy
from tests.support.takeovers import ENDLESS
from userlock import LockLost, UserLock
from userlock._acquisition import acquire
from userlock._stores.redis import lua

FENCE_KEY = f"{{{KEY}}}:fence"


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


def test_a_kept_user_is_renewed_reclaimed_and_awaited_by_close(own_server, locks, kinds):
    with create_engine("sqlite://").connect() as connection:
        connection.execute(text("CREATE TABLE wallets (gold)"))
        with locks.hold(USER):
            connection.execute(text("INSERT INTO wallets VALUES (100)"))
        closer = Task(locks.close)
        own_server.restart()
        until(lambda: "reclaimed" in kinds)

        (kept,), line = locks._manager().unfinished, own_server.client.get(KEY)
        kept.postpone(0)
        until(lambda: own_server.client.get(KEY) != line)
        assert not closer.done
        connection.commit()
    closer.result()
    assert (kinds, own_server.client.exists(KEY)) == (["acquired", "reclaimed", "released"], 0)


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


def test_a_holder_replaces_its_predecessor_on_a_replica_that_lagged(
    own_server, locks, kinds, watch
):
    with Holder(locks, resources={"mail"}, label="bystander") as bystander:
        with Holder(locks, resources={"bag"}):
            lagging = {key: own_server.client.get(key) for key in (KEY, FENCE_KEY)}
        with locks.hold(USER, resources={"bag"}, label="next") as lease:
            own_server.restart()
            for key, value in lagging.items():
                own_server.client.set(key, value, px=60_000)
            watch()
            until(lambda: kinds.count("reclaimed") == 2 or "lost" in kinds)
            assert [each.label for each in locks.inspect(USER).holders] == ["bystander", "next"]
    assert not lease.lost and not bystander.lease.lost


def test_a_grant_that_was_read_late_is_checked_before_it_is_used(
    own_server, locks, graceless, monkeypatch
):
    """As when gevent's hub is blocked for a whole grace, with the grant waiting in the socket."""
    monkeypatch.setattr(acquire, "LONGEST_UNWATCHED", 0)
    store = locks._manager().store

    def acquire_and_stall(*arguments):
        del store.acquire
        grant = store.acquire(*arguments)
        own_server.stop()
        own_server.start(is_old=True)
        rivals.append(Holder(graceless).entered())
        return grant

    rivals, store.acquire = [], acquire_and_stall
    request = Task(visit, locks)
    until(lambda: request.done or (rivals and graceless.inspect(USER).waiters))
    assert not request.done
    locks.close()
    rivals[0].leave()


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
