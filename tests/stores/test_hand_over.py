"""A woken waiter enters as soon as its claim is sent."""

import ctypes
import time

import pytest

from tests.support import KEY, USER, as_another_process, is_free, throughout, until
from tests.support.actors import Holder, Task, visit
from tests.support.places import until_asleep
from userlock import LockLost
from userlock._stores import base
from userlock._stores.redis import lua
from userlock._stores.redis.claims import SHORTEST_RESERVATION
from userlock._stores.redis.format import channel_of
from userlock._stores.waiters import waiters
from userlock.testing import held_by_other, outage, wait_until_queued


@pytest.fixture
def elsewhere(server, connect):
    return as_another_process(connect(server.url, lease=600))


@pytest.fixture
def no_keep_alives(monkeypatch):
    monkeypatch.setattr(base, "PLACE_TTL", 600)
    monkeypatch.setattr(base, "KEEP_ALIVE", 600)
    monkeypatch.setattr(base, "POLL", 600)


def only_waiter():
    (waiter,) = waiters.get().values()
    return waiter


def place_of_waiter(locks):
    kept = locks._manager().store._keep_alives.places.get(only_waiter().request.token)
    return kept and (kept.place or only_waiter()._last.place)


@pytest.mark.parametrize("same_process", [False, True])
def test_the_wake_up_is_enough_and_the_claim_makes_a_full_lease(
    server, connect, elsewhere, no_keep_alives, same_process
):
    locks = connect(server.url, lease=900, max_hold=None, wait=100)
    with held_by_other(locks if same_process else elsewhere, USER, lease=600) as before:
        waiter = Holder(locks)
        until_asleep(locks)
        published, queued = server.calls("publish"), server.calls("zrangebyscore")
    with waiter:
        until(lambda: server.client.pttl(KEY) > 800_000)
        assert waiter.lease.fence > before.fence
    assert server.calls("zrangebyscore") == queued  # it did not ask again
    assert server.calls("publish") == published + (not same_process)
    assert not waiter.lease.lost


def test_until_an_answer_comes_it_counts_on_its_reservation_alone(
    proxy, server, connect, elsewhere
):
    locks = connect(proxy.url, redis_timeout=0.3)
    with held_by_other(elsewhere, USER):
        waiter = Holder(locks)
        until_asleep(locks)
        proxy.delay_request(hang_up=False, containing=lua.RENEW.source[:60])
    with waiter:
        proxy.partitioned = True
        with elsewhere.hold(USER):
            with pytest.raises(LockLost):
                waiter.lease.check()
        proxy.partitioned = False


def test_once_its_claim_is_answered_it_counts_on_a_full_lease(own_server, connect):
    locks = connect(own_server.url)
    with held_by_other(locks, USER):
        waiter = Holder(locks)
        until_asleep(locks)
    with waiter:
        until(lambda: own_server.client.pttl(KEY) > 10_000)
        own_server.client.ping()  # by now it has also written the claim's answer
        own_server.freeze()
        until(lambda: waiter.lease._acquisition.valid_until > time.monotonic() + 10, patience=2)
        own_server.thaw()


def test_a_release_that_is_sent_again_wakes_the_next_again(proxy, server, connect, no_keep_alives):
    locks = connect(proxy.url, lease=600, wait=100)
    with held_by_other(locks, USER):
        waiter = Task(visit, locks)
        until_asleep(locks)
        proxy.drop_reply()
    assert waiter.result().fence


def test_the_first_renewal_stands_in_for_a_lost_claim(proxy, server, connect, elsewhere):
    locks = connect(proxy.url)
    with held_by_other(elsewhere, USER):
        waiter = Holder(locks)
        until_asleep(locks)
        proxy.delay_request(hang_up=False, containing=lua.RENEW.source[:60])
    with waiter:
        until(lambda: proxy.delayed and server.client.pttl(KEY) > 10_000)
        assert waiter.lease.locked
        # The claim was first given its time, or every hand-over on a long network would renew.
        assert time.monotonic() > waiter.lease._acquisition.asked_at + SHORTEST_RESERVATION / 3
    proxy.deliver()
    assert is_free(locks)


@pytest.mark.parametrize(("fence_shift", "end_shift"), [(-1, 0), (1, -1), (1, 1)])
def test_a_wake_up_for_an_earlier_reservation_lets_nobody_in(
    server, connect, elsewhere, no_keep_alives, fence_shift, end_shift
):
    locks = connect(server.url, wait=100)
    with held_by_other(elsewhere, USER):
        waiter = Holder(locks)
        until_asleep(locks)
        (token,), place = waiters.get(), place_of_waiter(locks)
        late = f"{token} {place[1] + fence_shift} {place[1] // 1000 + 600_000 + end_shift}"
        server.client.publish(channel_of(token.partition("-")[0]), late)
        until(lambda: waiter.lease or place_of_waiter(locks) != place)
        assert waiter.lease is None
    waiter.entered().leave()


def test_with_less_than_a_second_left_it_asks_first(server, connect, elsewhere, no_keep_alives):
    locks = connect(server.url, wait=100)
    with held_by_other(elsewhere, USER):
        waiter = Task(visit, locks)
        until_asleep(locks)
        kept_at, server_us = place_of_waiter(locks)
        earlier = base.Place(kept_at - (600 - base.margin(600) - 0.9), server_us)
        (kept,) = locks._manager().store._keep_alives.places.values()
        kept.place = earlier
        queued = server.calls("zrangebyscore")
    assert waiter.result().fence
    assert server.calls("zrangebyscore") == queued + 1


def test_a_reservation_that_is_taken_away_is_a_loss(server, connect, elsewhere):
    locks = connect(server.url)
    with held_by_other(elsewhere, USER):
        waiter = Holder(locks)
        wait_until_queued(locks, USER)
    with waiter:
        server.client.delete(KEY)
    assert waiter.lease.lost


def test_claims_go_on_after_a_script_flush(own_server, connect):
    locks = connect(own_server.url)
    for turn in range(40):
        with held_by_other(locks, USER):
            waiter = Holder(locks)
            wait_until_queued(locks, USER)
            if turn == 3:
                own_server.client.script_flush()
        waiter.entered().leave()
        assert not waiter.lease.lost
    assert own_server.client.script_exists(lua.RENEW.sha) == [True]


def test_a_woken_waiter_that_keeps_the_gil_past_its_reservation_keeps_its_lease(
    server, connect, elsewhere
):
    locks = connect(server.url)

    def request():
        with locks.hold(USER) as lease:
            was_early = lease._acquisition.answer.claim is not None
            ctypes.PyDLL(None).usleep(2_200_000)  # a C call that lets no other thread run
            return was_early, lease.locked

    with held_by_other(elsewhere, USER):
        waiter = Task(request)
        until_asleep(locks)
    assert waiter.result() == (True, True)


def test_a_claim_that_is_overtaken_by_later_tries_cannot_shorten_their_lease(server, connect):
    locks, cut_off = connect(server.url, lease=1.5, wait=30), connect(server.url)
    with held_by_other(locks, USER, resources={"bag"}):
        waiter = Holder(locks)
        until_asleep(locks)
        with outage(cut_off):
            in_the_way = Holder(cut_off, resources={"mail"}, on_unavailable="fail_open").entered()
    throughout(1.6, lambda: waiter.lease is None)
    in_the_way.leave()
    with waiter:
        throughout(1, lambda: waiter.lease.locked)
