"""What managed services and proxies do differently, staged in front of a real server."""

import re
from contextlib import closing

import pytest
import redis
from redis.sentinel import SentinelManagedConnection

from tests.support import KEY, OTHER, USER, is_free, until
from tests.support.actors import visit
from tests.support.checks import assert_never_fails_open, assert_works
from tests.support.fleets import SERVICE
from tests.support.outages import OPEN
from tests.support.proxy import Proxy
from userlock import LockUnavailable, LockUsageError, UserLock
from userlock._stores.redis import lua


def test_no_script_needs_more_than_redis_6_0(own_server, connect):
    locks = connect(own_server.url)
    with own_server.new_client().monitor() as monitor:
        assert_works(locks)
        own_server.client.echo("end")
        commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    writes = [each for each in commands if each.startswith("SET ")]
    assert len(writes) > 3
    assert all(re.search(r" PX \d+$", each) for each in writes)
    assert b"PXAT'" not in lua.ACQUIRE.source


def test_a_server_that_refuses_time(start_server, connect):
    server = start_server("--rename-command", "TIME", "")
    assert_never_fails_open(connect(server.url), "refuses TIME in scripts")


def test_a_proxy_that_hangs_up_on_what_it_does_not_know(proxy, connect):
    proxy.hangs_up_on = (b"\r\nINFO\r\n", b"\r\nSUBSCRIBE\r\n")
    assert_works(connect(proxy.url, on_unavailable=OPEN))


@pytest.mark.parametrize(
    "error", [b"no upstream host", b"upstream failure", b"ERR Connection refused"]
)
def test_a_proxys_own_errors_are_outages_and_leave_the_call_in_doubt(proxy, server, connect, error):
    proxy.rewrite_reply = lambda reply: re.sub(rb"(?m)^:\d{16}", b"-" + error, reply)
    with pytest.raises(LockUnavailable, match=error.decode().removeprefix("ERR ")):
        visit(connect(proxy.url, lease=600))
    until(lambda: is_free(connect(server.url)))


def test_one_dead_server_behind_a_proxy_is_no_outage_for_other_keys(proxy, server, connect):
    server.client.set(f"{{{KEY}}}:fence", 4 * 10**15, px=60_000)  # marks this user's replies
    proxy.rewrite_reply = lambda reply: re.sub(rb":4\d{15}", b"-no upstream host", reply)
    locks = connect(proxy.url, on_unavailable=OPEN)
    for _ in range(8):
        until(lambda: is_free(locks))
        assert visit(locks).degraded
    assert locks._manager().store._servers.breaker.failures == 0
    assert visit(locks, OTHER).fence
    assert proxy.connections == 2  # the callers', and that of the releases in the background


def test_a_sentinel_that_gives_no_epoch(shared_sentinel, connect):
    with closing(Proxy(shared_sentinel.sentinels[0])) as proxy:
        proxy.rewrite_reply = lambda reply: reply.replace(b"config-epoch", b"another-fact")
        with UserLock(f"redis+sentinel://127.0.0.1:{proxy.address[1]}/{SERVICE}") as locks:
            assert visit(locks).fence


def test_a_sentinel_clients_own_connection_class(shared_sentinel, connect):
    opened = []

    class Counted(SentinelManagedConnection):
        def _connect(self):
            opened.append(self.port)
            return super()._connect()

    sentinel = redis.Sentinel([each.address for each in shared_sentinel.sentinels])
    assert_works(connect(sentinel.master_for(SERVICE, connection_class=Counted)))
    assert set(opened) == {shared_sentinel.primary().port}


@pytest.mark.parametrize("scheme", ["valkey", "VALKEY"])
def test_a_valkey_url_is_the_same_address(server, connect, scheme):
    with connect(server.url.replace("redis", scheme)).hold(USER) as lease:
        assert connect(server.url).current() is lease


def test_valkey_urls_of_several_servers(shared_sentinel, shared_cluster, shared_quorum, connect):
    for fleet in (shared_sentinel, shared_cluster, shared_quorum):
        assert visit(connect(fleet.url.replace("redis+", "valkey+"))).user


def test_a_valkey_py_client_is_told_to_give_its_url(server):
    valkey = pytest.importorskip("valkey")
    with pytest.raises(LockUsageError, match="valkey://"):
        UserLock(valkey.Valkey(*server.address))


def test_a_clients_connect_function_runs_on_each_connection(start_server, connect):
    server = start_server("--requirepass", "secret")

    def log_in(connection):
        connection.on_connect()
        connection.send_command("AUTH", "secret")
        assert connection.read_response() in (b"OK", "OK")

    assert_works(connect(server.new_client(redis_connect_func=log_in)))


def test_a_connect_function_that_raises_is_named(server, connect):
    client = server.new_client(redis_connect_func=lambda _: {}["token"])
    assert_never_fails_open(connect(client), "redis_connect_func raised KeyError")
