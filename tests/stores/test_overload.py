"""Many holders and many waiters harm nobody else."""

from math import inf

import pytest

from tests.support import KEY, USER, as_another_process, throughout, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.outages import OPEN
from tests.support.places import places_of, until_asleep
from userlock import LockTimeout, LockUnavailable
from userlock._scope import Scope
from userlock._stores import base


@pytest.mark.needs_scopes
def test_holders_beyond_the_limit_queue_in_order(locks):
    holders = [Holder(locks, shared=True) for _ in range(128)]
    for holder in holders:
        holder.entered()
    beyond = []
    for count in (1, 2):
        beyond.append(Holder(locks, shared=True, wait=60))
        until_queued(locks, count)
    holders.pop().leave()
    with beyond[0]:
        state = locks.inspect(USER)
        assert (len(state.holders), len(state.waiters)) == (128, 1)
    for holder in [beyond[1].entered(), *holders]:
        holder.leave()


def ends_of_places(server):
    return [score for _, score in server.client.zrange(f"{{{KEY}}}:alive", 0, -1, withscores=True)]


def test_one_call_keeps_all_of_a_users_places(own_server, connect):
    locks = connect(own_server.url, lease=600, wait=60)
    with Holder(locks):
        queue = [Task(visit, locks) for _ in range(40)]
        until_queued(locks, 40)
        until(lambda: len(set(ends_of_places(own_server))) == 1)
        calls, first = own_server.calls("evalsha"), ends_of_places(own_server)[0]
        until(lambda: ends_of_places(own_server)[0] > first + base.PLACE_TTL * 1000)
        assert len(ends_of_places(own_server)) == 40
        assert own_server.calls("evalsha") - calls < 40
    assert all(each.result().fence for each in queue)


def test_a_waiter_enters_early_on_a_place_that_was_kept_for_it(server, connect):
    locks = connect(server.url, lease=600, wait=60)
    with Holder(locks):
        waiter = Holder(locks)
        until(lambda: until_asleep(locks).place)
    with waiter:
        assert waiter.lease._acquisition.answer.claim is not None


def test_a_sleeping_waiter_notices_that_the_key_was_deleted(server, connect):
    locks = connect(server.url, lease=600, wait=100)
    with Holder(locks):
        waiter = Task(visit, locks)
        until_asleep(locks)
        server.client.delete(KEY)
        assert waiter.result().fence


def test_a_process_whose_hub_is_blocked_loses_its_places(server, connect, run):
    locks = connect(server.url, lease=600)
    with Holder(locks):
        program = run("blocked_hub", server.url, 30, patched=True)
        until_queued(locks, 30)
        program.tell()
        assert program.hear() == "blocked"
    assert visit(locks, wait=20).fence  # one reservation after another would take 30 s or more
    program.tell()
    assert program.hear() == 30


def test_a_sleeping_waiter_does_not_fail_open_beside_a_holder_that_came_since(
    proxy, server, connect
):
    locks = connect(proxy.url, redis_timeout=0.5, lease=600, on_unavailable=OPEN)
    with Holder(locks):
        elsewhere = Holder(as_another_process(connect(server.url, lease=600)))
        until_queued(locks)
        waiter = Task(visit, locks, wait=4)
        until_queued(locks, 2)
        until(lambda: server.listeners() == 2)
        until_asleep(locks)
    with elsewhere:
        until(lambda: all(each.held_elsewhere for each in places_of(locks)))
        proxy.partitioned = True
        with pytest.raises(LockUnavailable):
            waiter.result()
        proxy.partitioned = False


def test_the_subscription_lasts_for_as_long_as_anyone_sleeps(server, connect, monkeypatch):
    monkeypatch.setattr("userlock._stores.redis.subscriber.LINGER", 1.5)
    locks = connect(server.url, lease=600)
    with Holder(locks):
        waiter = Task(visit, locks)
        until(server.listeners)
        throughout(2, server.listeners)
    assert waiter.result().fence


@pytest.fixture
def without_keep_alives(monkeypatch):
    """From its call on, no keep-alive is due by its interval, and the subscription never ends."""
    monkeypatch.setattr("userlock._stores.redis.subscriber.LINGER", 600)
    return lambda: monkeypatch.setattr(base, "PLACE_TTL", 600)


def join_and_die(locks):
    dead = base.Request(KEY, "dead-01", Scope(), "dead", 600, 64, 7)
    assert locks._manager().store.acquire(dead, True, None).is_queued


def test_a_sleeping_waiter_enters_when_the_dead_one_in_its_way_expires(
    server, connect, without_keep_alives
):
    locks = connect(server.url, lease=600, wait=60)
    with Holder(locks, resources=["bag"]):
        join_and_die(locks)
        without_keep_alives()
        waiter = Task(visit, locks, resources=["mail"])
        until_queued(locks, 2)
        assert waiter.result().fence


@pytest.mark.parametrize("in_the_way", ["dead waiter", "dead holder", "foreign holder"])
def test_a_waiter_still_looks_in_time_when_the_one_before_it_has_given_up(
    server, connect, without_keep_alives, in_the_way
):
    locks = connect(server.url, lease=600, wait=60)
    store = locks._manager().store
    if in_the_way == "foreign holder":
        server.client.set(KEY, "theirs", px=2000)
    elif in_the_way == "dead holder":
        store.acquire(base.Request(KEY, "dead-02", Scope(shared=True), "", 2, 64, 7), True, None)
    else:
        bag = Scope(frozenset(["bag"]))
        store.acquire(base.Request(KEY, "dead-02", bag, "", 600, 64, 7), True, None)
        join_and_die(locks)
    without_keep_alives()
    first = Task(visit, locks, resources=["mail"], wait=1)
    until(lambda: places_of(locks))
    second = Task(visit, locks, resources=["pets"])
    until(lambda: len(places_of(locks)) == 2)
    for kept in places_of(locks):
        kept.kept_at = -inf  # so one keep-alive is due, which wakes only the first to ask
    with pytest.raises(LockTimeout):
        first.result()
    assert second.result().fence
