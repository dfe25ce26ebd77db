"""The circuit breaker."""

import threading

import pytest
import redis

from tests.support import KEY, OTHER, USER, throughout, until
from tests.support.actors import Task, visit
from tests.support.outages import OPEN, out_of_memory, until_healthy
from userlock import (
    LockUnavailable,
    LockUsageError,
)
from userlock._stores.redis.transport import breaker


def open_breaker(locks, proxy):
    proxy.partitioned = True
    for _ in range(5):
        with pytest.raises(LockUnavailable):
            Task(visit, locks, OTHER).result()


def test_an_open_breaker_answers_new_callers_but_lets_holders_through(
    proxy, server, connect, monkeypatch, caplog
):
    monkeypatch.setattr(breaker, "PROBE_INTERVAL", 600)
    locks = connect(proxy.url, redis_timeout=0.3)
    with locks.hold(USER, lease=6) as lease:
        open_breaker(locks, proxy)
        proxy.partitioned = False
        with pytest.raises(LockUnavailable) as caught:  # Redis would grant this one
            visit(locks, ("US", 1))
        assert isinstance(caught.value.__cause__, redis.TimeoutError)
        before = server.client.get(KEY)
        until(lambda: server.client.get(KEY) != before)
        assert lease.locked
    until(lambda: not server.client.exists(KEY), patience=1)
    assert len(caplog.records) == 1


def test_one_probe_at_a_time_closes_the_breaker_with_no_caller_paying(down, connect, caplog):
    caplog.set_level("INFO", "userlock")
    locks = connect(down.url, redis_timeout=30, on_unavailable=OPEN)
    assert all(visit(locks).degraded for _ in range(5))
    down.start(is_old=True)
    until(lambda: "answers again" in caplog.text)
    assert down.connections_made() == 2  # the probe's, and this question's
    burst = [Task(visit, locks, ("KR", number)) for number in range(10)]
    assert [each.result().degraded for each in burst] == [False] * 10


def test_a_server_that_is_up_but_cannot_write_keeps_the_breaker_open(own_server, connect):
    locks = connect(own_server.url, on_unavailable=OPEN)
    out_of_memory(own_server)
    assert all(visit(locks).degraded for _ in range(5))
    before = own_server.client.info("commandstats")["cmdstat_evalsha"]["calls"]
    until(lambda: own_server.client.info("commandstats")["cmdstat_evalsha"]["calls"] > before + 1)
    assert locks._manager().store._servers.breaker.is_open()
    own_server.client.config_set("maxmemory", 0)
    until_healthy(locks)


def test_an_open_breaker_does_not_pass_a_wrong_password_off_as_an_outage(down, connect):
    locks = connect(down.url.replace("//", "//:wrong@"), on_unavailable=OPEN)
    assert all(visit(locks).degraded for _ in range(5))
    down.start()
    with pytest.raises(LockUsageError):
        until(lambda: not visit(locks).degraded)
    with pytest.raises(LockUsageError):
        visit(locks)


@pytest.mark.parametrize("reason", ["no more callers", "close"])
def test_every_opening_gets_its_closing(down, connect, monkeypatch, reason):
    if reason == "no more callers":
        monkeypatch.setattr(breaker, "FORGET_AFTER", 0)
    events = []
    locks = connect(down.url, on_unavailable=OPEN, on_event=lambda e: events.append(e.kind))
    until(lambda: visit(locks) and "breaker_opened" in events)
    if reason == "close":
        locks.close()
    until(lambda: "breaker_closed" in events)
    assert [kind for kind in events if "breaker" in kind] == ["breaker_opened", "breaker_closed"]


def test_a_closing_waits_for_a_slow_listener_to_hear_the_opening(down, connect, caplog):
    caplog.set_level("INFO", "userlock")
    heard, is_slow, go_on = [], [], threading.Event()

    def listener(event):
        if event.kind == "breaker_opened":
            is_slow.append(True)
            go_on.wait(20)
        if "breaker" in event.kind:
            heard.append(event.kind)

    locks = connect(down.url, on_unavailable=OPEN, on_event=listener)
    requests = Task(lambda: [visit(locks) for _ in range(5)])
    until(lambda: is_slow)
    down.start()
    until(lambda: "answers again" in caplog.text)
    throughout(0.1, lambda: heard == [])
    go_on.set()
    requests.result()
    until(lambda: heard == ["breaker_opened", "breaker_closed"])
