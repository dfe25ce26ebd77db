"""A connection that fails says nothing about the server, and no caller waits for another."""

import socket
import time
from contextlib import ExitStack, closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import KEY, OTHER, USER, as_another_process, is_free, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.outages import OPEN
from tests.support.places import until_asleep
from tests.support.proxy import Proxy
from userlock import LockTimeout, LockUnavailable
from userlock._runtime import native
from userlock._stores.redis.transport import dialer, wire
from userlock._stores.waiters import waiters

NAME = "redis.invalid"


def test_a_reply_that_never_comes_lets_nobody_fail_open(proxy, server, connect):
    events = []
    locks = connect(proxy.url, redis_timeout=0.5, on_unavailable=OPEN, on_event=events.append)
    with Holder(as_another_process(connect(server.url))):
        visit(locks, OTHER)
        proxy.drop_reply(hang_up=False)
        burst = [Task(visit, locks, ("US", number)) for number in range(20)]
        assert all(each.result().fence for each in burst)
        with pytest.raises(LockTimeout):
            visit(locks, wait=0)
    assert not [event for event in events if "breaker" in event.kind]


def test_a_reply_to_no_command_of_ours_ends_the_connection(proxy, server, connect):
    locks, stray = connect(proxy.url), [b"+OK\r\n"]
    with Holder(as_another_process(connect(server.url))):
        visit(locks, OTHER)
        proxy.rewrite_reply = lambda reply: stray.pop() + reply if stray else reply
        assert visit(locks, OTHER).fence
        with pytest.raises(LockTimeout):
            visit(locks, wait=0)
    assert proxy.connections == 2


def test_idle_connections_that_were_dropped_without_a_word(proxy, connect):
    locks = connect(proxy.url, redis_timeout=0.3, on_unavailable=OPEN)
    visit(locks)
    proxy.forget_connections()
    with locks.hold(USER, wait=0) as lease:
        assert lease.fence
        proxy.forget_connections()
    assert is_free(locks)


def test_the_policy_is_asked_after_one_fresh_connection(proxy, connect):
    locks = connect(proxy.url, redis_timeout=0.2, on_unavailable=lambda _: made.append(count()))
    visit(locks)
    made, count, proxy.partitioned = [], lambda: proxy.connections, True
    with pytest.raises(LockUnavailable):
        visit(locks)
    assert made == [2]


def test_the_breaker_counts_round_trips_and_not_their_calls(own_server, connect):
    locks = connect(own_server.url, redis_timeout=0.5)
    visit(locks)
    own_server.freeze()
    for request in [Task(visit, locks, ("US", number)) for number in range(20)]:
        with pytest.raises(LockUnavailable):
            request.result()
    own_server.thaw()
    assert 1 <= locks._manager().store._servers.breaker.failures <= 2
    assert visit(locks, wait=0).fence


def test_callers_send_without_waiting_for_the_replies_before_them(proxy, server, connect):
    locks = connect(proxy.url, redis_timeout=30)
    visit(locks)
    proxy.drop_reply(hang_up=False)
    holders = []
    for number in range(5):
        holders.append(Holder(locks, ("KR", number)))
        until(lambda number=number: server.client.exists(f"GlobalUserLock:KR:{number}"))
    assert [each.lease for each in holders] == [None] * 5
    proxy.cut_connections()
    for holder in holders:
        holder.entered().leave()


def test_after_a_script_flush_one_call_carries_the_script(own_server, connect):
    locks = connect(own_server.url, redis_timeout=30)
    visit(locks)
    own_server.client.script_flush()
    loads = own_server.calls("eval")
    own_server.freeze()
    holders = [Holder(locks, ("KR", number)) for number in range(50)]
    until(lambda: len(waiters.get()) == 50)
    own_server.thaw()
    assert all(holder.entered().lease.fence for holder in holders)
    assert own_server.calls("eval") == loads + 1
    for holder in holders:
        holder.leave()


def test_more_calls_than_the_system_buffers(own_server, connect):
    locks = connect(own_server.url, redis_timeout=30)
    visit(locks)
    socket_of(locks).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    own_server.freeze()
    resources = {f"{number:x>250}" for number in range(64)}
    burst = [Task(visit, locks, ("KR", number), resources=resources) for number in range(40)]
    until(lambda: multiplexer_of(locks)._session.stream.unwritten)
    own_server.thaw()
    assert all(each.result().fence for each in burst)


def multiplexer_of(locks):
    return locks._manager().store._servers.multiplexers.for_caller()


def socket_of(locks):
    return multiplexer_of(locks).connection.connected()._sock


def test_tcp_keepalive_is_on_whatever_the_client_says(server, connect):
    locks = connect(server.new_client(socket_keepalive=False))
    visit(locks)
    assert socket_of(locks).getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert socket_of(locks).getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30


def test_a_failover_behind_one_name(start_server, connect):
    old, new = start_server("--repl-diskless-sync-delay", 0), start_server()
    with closing(Proxy(old)) as name:
        locks = connect(name.url, on_unavailable=OPEN, lease=600)
        visit(locks)
        old.client.replicaof(*new.address)
        name.server = new
        with Holder(locks) as first:
            waiter = Holder(locks)
            until_queued(locks)
        with waiter:
            assert waiter.lease.fence > first.lease.fence
            until(lambda: new.client.pttl(KEY) > 100_000)  # its claim went to the new primary
        locks.close()


def test_a_failover_in_a_cluster_of_one_shard_behind_one_name(start_server, connect):
    def start_node(number):
        settings = ["--cluster-enabled", "yes", "--cluster-config-file", f"{number}.conf"]
        return start_server(*settings, "--repl-diskless-sync-delay", 0)

    old, new = start_node(1), start_node(2)
    old.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
    old.client.execute_command("CLUSTER", "MEET", *new.address)
    old_id = old.client.execute_command("CLUSTER", "MYID")
    until(lambda: old_id in new.client.execute_command("CLUSTER", "NODES"))
    new.client.execute_command("CLUSTER", "REPLICATE", old_id)
    until(lambda: all(b"Cluster state changed: ok" in each.log() for each in (old, new)))
    with closing(Proxy(old)) as name:
        locks = connect(name.url, on_unavailable=OPEN)
        assert visit(locks).fence
        new.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        until(lambda: old.client.info("replication")["role"] == "slave")
        name.server = new
        assert visit(locks, wait=0).fence
        locks.close()


@pytest.fixture
def name_server(monkeypatch):
    """Answers for NAME with whatever `answers` gives next. It never asks a real one."""
    real, answers = native.unpatched(socket, "getaddrinfo"), []

    def getaddrinfo(host, port, family, kind, protocol=0, flags=0):
        hosts = [host] if flags else answers.pop(0)()
        return [real(each, port, family, kind, 0, socket.AI_NUMERICHOST)[0] for each in hosts]

    unpatched = native.unpatched
    monkeypatch.setattr(
        native, "unpatched", lambda m, name: getaddrinfo if m is socket else unpatched(m, name)
    )
    yield answers
    dialer._last_found.clear()


@pytest.fixture
def stuck():
    """A lookup that lasts until the test ends."""
    gate = native.new_lock()
    gate.acquire()

    def look_up():
        with gate:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")

    yield look_up
    gate.release()


def test_a_lookup_that_hangs_is_given_up_and_made_again(server, connect, name_server, stuck):
    name_server += [stuck, lambda: ["127.0.0.1"]]
    locks = connect(f"redis://{NAME}:{server.port}", redis_timeout=0.5, on_unavailable=OPEN)
    assert Task(visit, locks).result().fence


def test_a_silent_name_server_is_an_outage_only_for_an_unknown_name(
    own_server, connect, name_server, stuck
):
    locks = connect(f"redis://{NAME}:{own_server.port}", redis_timeout=0.3)
    name_server += [stuck, stuck]
    with pytest.raises(LockUnavailable, match="lookup timed out"):
        Task(visit, locks).result()
    name_server += [lambda: ["127.0.0.1"], stuck]
    visit(locks)
    own_server.client.client_kill_filter(_type="normal", skipme=True)
    assert visit(locks, wait=0).fence
    assert name_server == []


def test_a_slow_lookup_after_a_failover_is_waited_for(start_server, connect, name_server):
    old = start_server()
    new = start_server("--bind", "127.0.0.2", "--port", old.port)
    locks = connect(f"redis://{NAME}:{old.port}", redis_timeout=2, on_unavailable=OPEN)
    sleep = native.unpatched(time, "sleep")
    name_server += [lambda: ["127.0.0.1"], lambda: sleep(0.7) or ["127.0.0.2"]]
    visit(locks)
    old.client.replicaof("127.0.0.1", new.port)
    assert visit(locks).fence


def test_silent_addresses_leave_time_for_the_next(server, connect, name_server):
    with ExitStack() as stack:
        for host in ("127.0.0.2", "127.0.0.3"):  # Linux ignores a connection beyond the backlog
            listener = stack.enter_context(socket.create_server((host, server.port), backlog=0))
            stack.enter_context(socket.create_connection(listener.getsockname()))
        name_server.append(lambda: ["127.0.0.2", "127.0.0.3", "127.0.0.1"])
        assert visit(connect(f"redis://{NAME}:{server.port}"), wait=0).fence


def test_a_waiters_policy_is_asked_as_soon_as_its_keep_alive_has_failed(proxy, connect):
    locks = connect(proxy.url, redis_timeout=0.3, lease=600, wait=60)
    with Holder(locks):
        waiter = Task(visit, locks)
        until_asleep(locks)
        session, proxy.partitioned = multiplexer_of(locks)._session, True
        with pytest.raises(LockUnavailable):
            waiter.result()
        assert multiplexer_of(locks)._session is session  # it did not ask for itself
        proxy.partitioned = False


def test_each_address_of_a_name_is_tried(server, connect, name_server):
    name_server.append(lambda: ["127.0.0.2", "127.0.0.1"])
    assert visit(connect(f"redis://{NAME}:{server.port}"), wait=0).fence


def test_a_pause_of_the_process_does_not_cost_an_address_its_try(
    server, connect, name_server, monkeypatch
):
    name_server += [lambda: ["127.0.0.2", "127.0.0.1"]] * 2
    dial, tried = dialer._Dialing._dial, []

    def dial_after_a_pause(self, opened, address, timeout):
        tried.append(self)
        monkeypatch.setattr(dialer, "now", lambda: time.monotonic() + 60)
        return dial(self, opened, address, timeout)

    monkeypatch.setattr(dialer._Dialing, "_dial", dial_after_a_pause)
    monkeypatch.setattr(dialer, "_failed_at", {})
    assert visit(connect(f"redis://{NAME}:{server.port}"), wait=0).fence
    assert tried[0] is tried[1]


def test_a_flood_for_one_user_puts_few_calls_ahead_of_another(proxy, server, connect):
    # Without a grace, no call waits for a greeting, whose reply would be dropped too.
    locks = connect(proxy.url, redis_timeout=30, max_waiters=200, wait=60, grace=0)
    visit(locks)
    calls = server.calls("evalsha")
    proxy.drop_reply(hang_up=False)
    flood = [Task(visit, locks, shared=True) for _ in range(150)]
    until(lambda: len(waiters.get()) == 150)
    bystander = Task(visit, locks, OTHER)
    until(lambda: server.client.exists(locks.key(OTHER)))
    assert server.calls("evalsha") - calls - 1 == multiplexer_of(locks)._session._most_for_one_key
    proxy.cut_connections()
    assert all(not each.result().lost for each in [bystander, *flood])


@settings(derandomize=True, database=None, max_examples=50)
@given(st.binary(), st.integers(), st.integers(0, 100))
def test_replies_may_be_cut_anywhere(text, number, cut):
    data = b":%d\r\n*3\r\n%b*0\r\n$-1\r\n+OK\r\n" % (number, wire.pack(text))
    first, rest = wire.parse(data[:cut])
    second, rest = wire.parse(rest + data[cut:])
    assert (first + second, rest) == ([number, [text, [], None], b"OK"], b"")
