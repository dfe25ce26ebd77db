"""What the lock keeps in Redis, what it costs there, and how it lives with other services."""

import json
import os
import socket
import time
from contextlib import ExitStack

import pytest
from tenacity import wait_fixed

from tests.support import KEY, USER, throughout, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.checks import assert_every_key_expires
from tests.support.threads import background_threads
from userlock import LockLost, LockTimeout, read_only
from userlock._stores import base


@pytest.fixture
def locks(server, connect):
    return connect(server.url)


def test_a_lock_held_from_outside_makes_a_request_wait(server, connect, monkeypatch):
    monkeypatch.setattr(base, "KEEP_ALIVE", 600)  # so only the poll for foreigners can notice
    locks = connect(server.url, retry_wait=wait_fixed(600), wait=100)
    assert server.client.set(KEY, "theirs", nx=True, px=60_000)
    waiter = Task(visit, locks)
    until_queued(locks)
    throughout(0.2, lambda: not waiter.done)
    (holder,) = locks.inspect(USER).holders
    assert (holder.foreign, holder.pid) == (True, None)
    server.client.delete(KEY)
    assert waiter.result().fence


@pytest.mark.parametrize("scope", [{}, {"shared": True}, {"resources": {"mail"}}], ids=str)
def test_every_kind_of_hold_excludes_and_is_excluded_by_a_plain_lock(server, locks, scope):
    with locks.hold(USER, **scope):
        assert server.client.type(KEY) == b"string"
        assert server.client.set(KEY, "theirs", nx=True, px=60_000) is None
    assert server.client.set(KEY, "theirs", nx=True, px=60_000)
    with pytest.raises(LockTimeout):
        visit(locks, wait=0, **scope)


FOREIGN_WRITES = {
    "bytes": lambda client: client.set(KEY, b"\xff\x00"),
    "empty": lambda client: client.set(KEY, ""),
    "hash": lambda client: client.hset(KEY, "them", 1),
    "sorted set": lambda client: client.zadd(KEY, {"them": 1}),
    "later format": lambda client: client.set(KEY, "userlock/2\nheld 1 1 1 t x {}\n"),
    "header only": lambda client: client.set(KEY, "userlock/1\n"),
    "damaged": lambda client: client.set(KEY, "userlock/1\nheld 1 1 1 t x {}\nmore"),
}


@pytest.mark.parametrize("write", FOREIGN_WRITES.values(), ids=FOREIGN_WRITES)
def test_any_other_value_is_a_foreign_holder_and_is_never_touched(server, locks, write):
    with locks.hold(USER, lease=0.3) as lease:
        server.client.delete(KEY)
        write(server.client)
        theirs = server.client.dump(KEY)
        until(lambda: lease.lost)
    with pytest.raises(LockTimeout):
        visit(locks, wait=0.06)
    assert locks.inspect(USER).holders[0].foreign
    assert (server.client.dump(KEY), server.client.pttl(KEY)) == (theirs, -1)
    server.client.delete(KEY)


def test_renewal_never_recreates_a_key(server, locks, caplog):
    with locks.hold(USER, lease=1.5) as lease:
        server.client.delete(KEY)
        until(lambda: lease.lost)
        with pytest.raises(LockLost, match="deleted"):
            lease.check()
        assert not server.client.exists(KEY)
    assert [record.levelname for record in until(lambda: caplog.records)] == ["ERROR"]


def test_a_loss_that_only_the_release_finds_is_reported(server, locks, caplog):
    with locks.hold(USER) as lease:
        server.client.delete(KEY)
        following = Holder(locks).entered()
    assert lease.lost
    assert "deleted" in caplog.text
    following.leave()
    assert not following.lease.lost


def test_the_key_never_outlasts_max_hold(server, locks):
    with locks.hold(USER, max_hold=2):
        assert 0 < server.client.pttl(KEY) <= 2000
    with locks.hold(USER, lease=1.5, max_hold=1.6):
        granted = server.client.get(KEY)
        renewed = until(lambda: (record := server.client.get(KEY)) != granted and record)
    expires, since = map(int, renewed.split(b" ")[1:3])
    assert 1500 < expires - since < 1900  # a whole lease from the renewal would pass 1900


def test_the_fence_grows_though_the_clock_was_set_back(server, locks):
    ahead = visit(locks).fence + 3600 * 10**6
    server.client.set(f"{{{KEY}}}:fence", ahead, px=60_000)
    assert [visit(locks).fence, visit(locks).fence] == [ahead + 1, ahead + 2]
    assert server.client.ttl(f"{{{KEY}}}:fence") > 3500


def test_format_1_is_written(server, locks):
    about = {"label": "buy", "host": socket.gethostname(), "pid": os.getpid()}
    with locks.hold(USER, label="buy", resources={"mail", "a b,*"}) as lease:
        waiter = Task(visit, locks, label="buy", shared=True)
        until_queued(locks)
        header, line, end = server.client.get(KEY).decode().split("\n")
        (queued,) = server.client.zrange(f"{{{KEY}}}:queue", 0, -1)
        assert server.client.zrange(f"{{{KEY}}}:alive", 0, -1) == [queued]
        helpers = {f"{{{KEY}}}:{name}".encode() for name in ("queue", "alive", "fence")}
        assert set(server.client.keys()) == {KEY.encode(), *helpers}
        assert_every_key_expires(server.client)
    waiter.result()
    state, expires, since, fence, _, scope, rest = line.split(" ", 6)
    assert (header, state, scope, end) == ("userlock/1", "held", "x,a%20b%2C%2A,mail", "")
    assert (int(expires) - int(since), int(fence), json.loads(rest)) == (15000, lease.fence, about)
    assert queued.split(b" ")[1] == b"s"


def test_format_1_is_read(server, locks):
    now = int(time.time() * 1000)
    holder = 'aa-01 x,mail {"label":"read mail","host":"web1","pid":7,"later":1}'
    waiter = 'bb-02 s,bag,mail {"label":"look","host":"web2","pid":8}'
    server.client.set(KEY, f"userlock/1\nheld {now + 60_000} {now} 5 {holder}\n", px=60_000)
    for name, score in (("queue", now * 1000), ("alive", now + 60_000)):
        server.client.zadd(f"{{{KEY}}}:{name}", {waiter: score})
        server.client.expire(f"{{{KEY}}}:{name}", 60)

    state = locks.inspect(USER)
    assert [(e.id, e.label, e.host, e.pid, e.resources, e.shared) for e in state.holders] == [
        ("aa-01", "read mail", "web1", 7, {"mail"}, False)
    ]
    assert [(e.id, e.resources, e.shared) for e in state.waiters] == [
        ("bb-02", {"bag", "mail"}, True)
    ]
    assert visit(locks, resources={"quests"}, wait=0).fence
    with pytest.raises(LockTimeout):
        visit(locks, resources={"bag"}, wait=0)

    with server.client.pubsub() as channel:
        channel.subscribe("userlock:wake:bb")
        assert channel.get_message(timeout=20)["type"] == "subscribe"
        server.client.delete(KEY)
        fence = visit(locks, resources={"quests"}, wait=0).fence
        token, reserved, expires = channel.get_message(timeout=20)["data"].split()
    assert (token, int(reserved) < fence, int(expires)) == (b"bb-02", True, now + 60_000)
    assert server.client.get(KEY).startswith(b"userlock/1\nreserved ")


def test_users_text_stays_text(server, locks):
    user = ("한국", "a'\"\r\n*]] redis.call('flushall') {x} %s \x00")
    with locks.hold(user, resources={user[1], "*", "?"}, label=user[1]):
        assert server.client.exists(locks.key(user))
        assert locks.inspect(user).holders[0].resources == {user[1], "*", "?"}
        assert Task(visit, locks, user, resources={"mail"}, wait=0).result().fence


def test_anonymous_and_read_only_requests_send_nothing(proxy, connect):
    locks = connect(proxy.url)
    visit(locks, None)
    locks.guard(user=lambda: None)(lambda: None)()
    locks.guard(user=lambda: USER)(read_only(lambda: None))()
    assert (proxy.round_trips, proxy.connections) == (0, 0)


def test_an_uncontended_hold_takes_two_round_trips_and_reentry_none(proxy, connect):
    locks = connect(proxy.url)
    with locks.hold(USER) as lease:
        visit(locks)
        locks.require(USER).check()
        assert lease.fence
    assert proxy.round_trips == 2


def test_a_wait_of_zero_tries_once(proxy, locks, connect):
    with Holder(locks), pytest.raises(LockTimeout):
        visit(connect(proxy.url), wait=0)
    assert proxy.round_trips == 1


def test_holds_and_waiters_cost_no_thread_or_connection_each(own_server, connect):
    locks = connect(own_server.url, lease=1.5, wait=30)
    users = [("KR", number) for number in range(100, 200)]
    with ExitStack() as stack:
        leases = [stack.enter_context(locks.hold(user)) for user in users]
        waiters = [Task(visit, locks, user) for user in users]
        for user in users:
            until_queued(locks, user=user)
        until(lambda: own_server.other_clients() == 4)  # callers, and one for each thread
        # Renewals, keep-alives and wake-ups.
        throughout(1.6, lambda: own_server.other_clients() == 4 and background_threads() == 3)
    assert all(waiter.result().fence for waiter in waiters)
    assert not any(lease.lost for lease in leases)
    locks.close()
    assert background_threads() == 0
    until(lambda: own_server.other_clients() == 0)


def test_a_block_that_outlives_close_leaves_no_connection(own_server, connect):
    locks = connect(own_server.url)
    with locks.hold(USER):
        locks.close(timeout=0)
    assert not own_server.client.exists(KEY)
    until(lambda: own_server.other_clients() == 0)


def test_wake_ups_come_back_after_their_connection_is_cut(own_server, connect):
    locks = connect(own_server.url)
    with Holder(locks):
        waiter = Task(visit, locks)
        until(own_server.listeners)
        assert own_server.client.client_kill_filter(_type="pubsub") == 1
        until(own_server.listeners)
    assert waiter.result().fence
