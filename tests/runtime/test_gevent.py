"""What only greenlets can do to a lock. These run under the monkey-patch."""

import asyncio
import gc
import itertools
import logging
import os
import time

import gevent
import greenlet
import pytest
import redis
from gevent import monkey
from gevent.hub import Hub
from gevent.threadpool import ThreadPool

from tests.support import OTHER, SHORT_LEASE, USER, is_free, until, until_queued
from tests.support.actors import Holder, visit
from userlock import Decision, LockTimeout, LockUsageError, Quorum
from userlock._acquisition.table import table
from userlock._runtime import native
from userlock._runtime.parker import GreenletParker, ThreadParker
from userlock._scope import Scope
from userlock._stores import base
from userlock._stores.redis import claims
from userlock._stores.redis.calls import InspectCall
from userlock._stores.redis.transport.multiplexer import Multiplexer
from userlock._stores.redis.transport.server import Server

block_the_hub = monkey.get_original("time", "sleep")


def test_a_handler_that_blocks_the_hub_keeps_its_lease(locks):
    with locks.hold(USER, lease=SHORT_LEASE) as lease:
        block_the_hub(2 * SHORT_LEASE)
        assert lease.locked
        assert locks.inspect(USER).holders


@pytest.mark.parametrize("connected", [False, True])
def test_a_stalled_hub_is_no_outage(server, connect, connected):
    locks = connect(server.url, redis_timeout=0.25, on_unavailable=Decision.FAIL_OPEN)
    if connected:
        visit(locks)
    callers = [gevent.spawn(visit, locks, ("KR", number)) for number in range(8)]
    for _ in range(4):
        gevent.sleep(0)
        block_the_hub(0.3)
        gevent.idle()
    assert [caller.get().degraded for caller in callers] == [False] * 8


def test_a_grant_that_expired_in_a_stalled_hub_is_not_entered(server, connect):
    locks = connect(server.url, lease=0.3)
    visit(locks)

    def request():
        with locks.hold(USER) as lease:
            return lease.locked and len(locks.inspect(USER).holders)

    caller = gevent.spawn(request)
    gevent.spawn(block_the_hub, 0.5)
    assert caller.get() == 1


def kill_at_switch(nth, function):
    """Run `function` in a greenlet that is killed at its nth switch. Says if it got that far."""
    victim = gevent.Greenlet(function)
    switches, killed = itertools.count(), []

    def trace(event, greenlets):
        if greenlets[0] is victim and not victim.dead and next(switches) == nth:
            killed.append(True)
            victim.kill(block=False)

    greenlet.settrace(trace)
    try:
        victim.start()
        result = victim.get()
    finally:
        greenlet.settrace(None)
    assert isinstance(result, gevent.GreenletExit) == bool(killed)
    return bool(killed)


@pytest.mark.parametrize("contended", [False, True])
def test_a_greenlet_killed_at_every_switch_point(url, connect, monkeypatch, contended):
    monkeypatch.setattr(base, "PLACE_TTL", 600)  # nothing may go away by expiring

    def request(locks, user):
        with locks.hold(user) as lease:
            gevent.sleep(0.005)
        return lease

    for nth in itertools.count():
        with connect(url, lease=600, max_hold=None) as locks:
            others = [gevent.spawn(request, locks, user) for user in [USER, OTHER] * 2 * contended]
            # These two stand behind the victim in the batch, so they ride on its round trips.
            others += [gevent.spawn_later(0, request, locks, ("US", each)) for each in range(2)]
            killed = kill_at_switch(nth, lambda locks=locks: request(locks, USER))
            assert not any(other.get().lost for other in others)
            until(lambda locks=locks: is_free(locks) and not table.get()._locks)
        if not killed:
            assert nth > 0
            return


@pytest.mark.parametrize("raised", [None, KeyError, TimeoutError, ConnectionError])
def test_a_gevent_timeout_during_a_round_trip_reaches_the_caller(own_server, connect, raised):
    locks = connect(own_server.url, redis_timeout=30, on_unavailable=Decision.FAIL_OPEN, lease=600)
    visit(locks)
    own_server.freeze()
    behind = gevent.spawn(visit, locks, OTHER)
    with pytest.raises(raised or gevent.Timeout), gevent.Timeout(0.05, raised):
        visit(locks)
    own_server.thaw()
    assert behind.get().fence
    until(lambda: own_server.client.keys("*:gone:*") and is_free(locks))


def test_a_gevent_timeout_that_fires_late_is_no_outage(own_server, connect):
    locks = connect(own_server.url, redis_timeout=0.3, on_unavailable=Decision.FAIL_OPEN)
    visit(locks)
    own_server.freeze()
    gevent.spawn(block_the_hub, 0.4)
    with pytest.raises(TimeoutError), gevent.Timeout(0.1, TimeoutError):
        visit(locks)
    own_server.thaw()


def test_another_greenlets_asyncio_task_is_not_ours(locks):
    async def task():
        with pytest.raises(LockUsageError):
            visit(locks)
        return gevent.spawn(visit, locks).get()

    assert asyncio.run(task()).fence


def test_a_gevent_timeout_during_the_wait_gives_up_the_place(locks, monkeypatch):
    monkeypatch.setattr(base, "PLACE_TTL", 600)
    with Holder(locks):
        with pytest.raises(gevent.Timeout), gevent.Timeout(0.1):
            visit(locks)
        until_queued(locks, 0)


def test_native_threads_and_greenlets_take_turns(locks):
    pool = ThreadPool(2)
    with locks.hold(USER) as first:
        assert pool.apply(locks.current) is None
        threads = [pool.spawn(visit, locks) for _ in range(2)]
        last = gevent.spawn(visit, locks)
        until_queued(locks, 3)
    assert len({first.fence, last.get().fence, *(each.get().fence for each in threads)}) == 4
    pool.kill()


@pytest.fixture
def in_other_thread():
    pool = ThreadPool(1)
    yield lambda function, *arguments: pool.apply(function, arguments)
    pool.kill()


def destroy_hub():
    """As a pool's thread does just before it ends."""
    gevent.get_hub().destroy(destroy_loop=True)


@pytest.mark.filterwarnings("error::ResourceWarning")
def test_close_hangs_up_connections_whose_hub_has_ended(own_server, connect, in_other_thread):
    locks = connect(own_server.url)
    in_other_thread(visit, locks)
    in_other_thread(destroy_hub)
    visit(locks)
    locks.close()
    until(lambda: not own_server.other_clients())


def open_multiplexer(own_server):
    server = Server(redis.Connection, {"host": "127.0.0.1", "port": own_server.port}, 30)
    multiplexer = Multiplexer(server, of_greenlets=True)
    multiplexer.exchange([InspectCall("key")])
    return multiplexer


def send_claim(multiplexer):
    request = base.Request("key", "aa-01", Scope(), "label", 1, 1, 7)
    queued = base.Busy(True, 1, place=base.Place(time.monotonic(), server_us=0))
    offer = base.Offer(1, base.PLACE_TTL * 1000)
    return claims.send_claim(multiplexer, request, queued, offer).claim


def test_a_claim_whose_hub_and_server_have_ended_is_unconfirmed(own_server, in_other_thread):
    multiplexer = in_other_thread(open_multiplexer, own_server)
    own_server.freeze()
    unanswered = in_other_thread(send_claim, multiplexer)
    in_other_thread(destroy_hub)
    own_server.stop()  # with unread data, which resets the connection
    assert not unanswered.is_confirmed()
    multiplexer.close()


def test_a_greenlet_that_runs_on_in_a_forked_child_leaves_its_parents_call_alone(
    own_server, connect
):
    locks = connect(own_server.url, redis_timeout=30)
    visit(locks)
    own_server.freeze()

    def request():
        try:
            return visit(locks).fence
        except LockUsageError:
            return None

    in_flight = gevent.spawn(request)
    gevent.idle()
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if in_flight.get(timeout=10) is None else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    own_server.thaw()
    assert in_flight.get(timeout=10)


def test_a_greenlet_that_was_connecting_at_a_fork_sends_nothing_in_the_child(own_server, connect):
    locks = connect(own_server.url.removesuffix("0") + "1", redis_timeout=30)
    connecting = gevent.spawn(visit, locks)
    gevent.sleep(0)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            connecting.join(timeout=10)
            os.write(writer, type(connecting.exception).__name__.encode())
        finally:
            os._exit(0)
    in_the_child = os.read(reader, 100)  # it blocks the hub, so the child goes first
    os.close(reader)
    os.close(writer)
    os.waitpid(child, 0)
    assert in_the_child == b"LockUsageError"
    assert connecting.get(timeout=10).fence
    assert own_server.calls("select") == 1


def test_no_greenlet_or_hub_is_left_behind(url, connect):
    def alive():
        gc.collect()
        found = [each for each in gc.get_objects() if isinstance(each, greenlet.greenlet)]
        return {each for each in found if each and (isinstance(each, Hub) or each.parent)}

    with connect(url) as locks:
        visit(locks)  # the main hub's own helpers come to stay
    before = alive()
    with connect(url) as locks, Holder(locks, lease=0.3), pytest.raises(LockTimeout):
        visit(locks, wait=0.2)
    until(lambda: alive() <= before)


def test_looking_for_a_claims_answer_never_switches_greenlets(own_server):
    """It is done under a native mutex, on which another greenlet would block the hub."""
    multiplexer, switches = open_multiplexer(own_server), []
    assert not send_claim(multiplexer).is_confirmed()
    own_server.freeze()
    unanswered = send_claim(multiplexer)
    greenlet.settrace(lambda *switch: switches.append(switch))
    try:
        assert not unanswered.is_confirmed()
    finally:
        greenlet.settrace(None)
    assert switches == []
    multiplexer.close()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_connecting_does_not_wait_for_the_hubs_thread_pool(server, connect, host):
    pool, gate = gevent.get_hub().threadpool, monkey.get_original("_thread", "allocate_lock")()
    with gate:
        busy = [pool.spawn(lambda: gate.acquire() and gate.release()) for _ in range(pool.maxsize)]
        request = gevent.spawn(visit, connect(f"redis://{host}:{server.port}"))
        assert request.get(timeout=10).fence
    gevent.wait(busy)


def test_a_burst_after_a_script_flush_beside_a_handler_that_takes_the_cpu(own_server, connect):
    locks = connect(own_server.url, redis_timeout=0.25, on_unavailable=Decision.FAIL_OPEN)
    visit(locks)
    own_server.client.script_flush()
    burst = [gevent.spawn(visit, locks, ("KR", number)) for number in range(1000)]
    for _ in range(5):
        gevent.sleep(0.001)
        block_the_hub(0.3)
    assert not any(each.get().degraded for each in burst)


def test_a_credential_provider_runs_in_the_applications_hub(start_server, connect):
    server, hubs = start_server("--requirepass", "secret"), []

    class Vault(redis.CredentialProvider):
        def get_credentials(self):
            hubs.append(gevent.get_hub())
            return ("secret",)

    locks = connect(server.new_client(credential_provider=Vault()))
    with locks.hold(USER, lease=0.6):
        until(lambda: len(hubs) == 2)  # the second is for the renewals
    assert hubs == [gevent.get_hub()] * 2

    with connect(server.new_client(credential_provider=Vault())).hold(USER, lease=1.5) as lease:
        block_the_hub(2)  # the renewal goes on with the last credentials
        assert lease.locked


@pytest.fixture
def written(monkeypatch):
    """Each logged message, with the thread on which a slow handler wrote it."""
    lines = []

    class SlowDisk(logging.Handler):
        def emit(self, record):
            block_the_hub(0.02)
            lines.append((record.getMessage(), native.thread_id()))

    monkeypatch.setattr(logging.getLogger("userlock"), "handlers", [SlowDisk()])
    return lines


def test_background_threads_that_log_at_once_all_go_on(start_server, connect, written):
    nodes = [start_server("--rename-command", "INFO", "") for _ in range(3)]
    with gevent.Timeout(10), pytest.raises(LockUsageError, match="INFO"):
        visit(connect(Quorum([node.url for node in nodes])))
    until(lambda: len(written) == 3)
    assert {thread for _, thread in written} == {native.thread_id()}


@pytest.mark.parametrize("is_hub_blocked", [False, True])
def test_a_loss_is_reported_once_while_its_handler_runs(url, connect, written, is_hub_blocked):
    def log_losses(event):
        if event.kind == "lost":
            logging.getLogger("userlock").error("heard")

    with connect(url, on_event=log_losses).hold(USER, max_hold=0.1):
        deadline = time.monotonic() + 10
        while len(written) < 2 and time.monotonic() < deadline:
            (block_the_hub if is_hub_blocked else gevent.sleep)(0.01)
        assert len(written) == 2
    gevent.idle()
    [(loss, logged_on), (heard, heard_on)] = written
    assert "in test_a_loss_is_reported_once_while_its_handler_runs" in loss
    assert heard == "heard"
    assert [logged_on != native.thread_id(), heard_on != native.thread_id()] == [is_hub_blocked] * 2


def test_another_thread_wakes_a_greenlet_without_touching_the_loops_count():
    """The hub changes that count without the GIL, and a lost step would end in a LoopExit."""
    parker, done, loop = GreenletParker(), ThreadParker(), gevent.get_hub().loop
    sleeper = gevent.spawn(parker.park, 60)
    gevent.sleep(0.001)
    before = loop.activecnt
    native.start_thread(lambda: (parker.unpark(), native.spawn_in(parker._hub, int), done.unpark()))
    done.park(20)  # which blocks the hub
    assert loop.activecnt == before
    sleeper.get(timeout=20)
