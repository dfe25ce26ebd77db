"""`status`, `list` and `release`."""

import json
import os
import signal
import subprocess
from functools import partial

import pytest

from tests.support import KEY, OTHER, USER, is_free, until
from tests.support.actors import Holder, Task, visit
from tests.support.command import USERLOCK
from tests.support.fleets import Fleet
from userlock.testing import held_by_other, wait_until_queued


@pytest.fixture(params=["server", "shared_sentinel", "shared_cluster", "quorum"])
def any_url(request, tmp_path):
    if request.param == "quorum":
        request.getfixturevalue("nobody_lags")
        with Fleet(tmp_path, 3) as fleet:
            yield fleet.url
    else:
        yield request.getfixturevalue(request.param).url


def test_every_verb_on_every_deployment(userlock, any_url, connect, monkeypatch):
    monkeypatch.setenv("USERLOCK_URL", any_url)
    locks = connect(any_url, lease=60)
    users = [("US", number) for number in range(12)]
    with locks.hold_all(*users), Holder(locks, label="buy"):
        listed = json.loads(userlock("list", "--json").out)
        assert {each["user"] for each in listed} == {"KR:1024", *(f"US:{n}" for n in range(12))}
        (holder,) = json.loads(userlock("status", "KR:1024", "--json").out)["holders"]
        assert (holder["label"], holder["pid"]) == ("buy", os.getpid())
        assert 30 < holder["time_left"] <= 60
        assert userlock("run", "--wait", 0, "KR:1024", "--", "true").status == 75
        assert userlock("release", "--holder", holder["id"], "KR:1024").status == 0
        assert userlock("run", "KR:1024", "--", "true").status == 0
    assert userlock("doctor").status == 0


def test_status_for_people_keeps_text_as_text(userlock, server, connect):
    locks, user = connect(server.url, prefix="a*[b]"), ("KR", "a:{b}%\x1b[2J")
    where = ["--url", server.url, "--prefix", "a*[b]"]
    with held_by_other(locks, user, label="buy\n\x1b]0;x\a", resources={"mail", "bag"}):
        waiter = Task(visit, locks, user, shared=True)
        wait_until_queued(locks, user)
        heading, holds, waits = userlock("status", ":".join(user), *where).out.splitlines()
        _, listed = userlock("list", *where).out.splitlines()
    waiter.result()
    assert heading.split() == ["STATE", "ID", "LABEL", "SCOPE", "HOST", "PID", "AGE", "LEFT"]
    assert holds.split()[2:4] == [r"buy\n\x1b]0;x\x07", "bag,mail"]
    assert waits.split()[2:5] == ["visit", "user", "(shared)"]
    assert listed.split()[:3] == [r"KR:a:{b}%\x1b[2J", "1", "1"]
    assert userlock("status", "KR:1", *where).out == "KR:1 is free\n"


def test_list_puts_the_longest_queue_first_and_scans(userlock, own_server, connect):
    locks = connect(own_server.url)
    own_server.client.mset({f"other:{n}": 1 for n in range(3000)} | {"GlobalUserLock:odd": 1})
    own_server.client.set("GlobalUserLock:US:7", "theirs", px=60_000)
    with held_by_other(locks, USER), held_by_other(locks, OTHER):
        waiter = Task(visit, locks, OTHER)
        wait_until_queued(locks, OTHER)
        listed = json.loads(userlock("list", "--url", own_server.url, "--json").out)
    waiter.result()
    assert [each["user"] for each in listed] == ["KR:2048", "KR:1024", "US:7"]
    assert listed[2]["holders"][0]["foreign"] and listed[2]["holders"][0]["time_left"] > 30
    assert (own_server.calls("scan") > 1, own_server.calls("keys")) == (True, 0)


def test_watch_goes_on_until_ctrl_c(server, connect):
    command = [USERLOCK, "list", "--watch", "--json", "--url", server.url]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job doesn't
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heed_ctrl_c) as watch:
        assert watch.stdout.readline() == b"[]\n"
        with connect(server.url).hold(USER):
            until(lambda: b"KR:1024" in watch.stdout.readline())
        watch.send_signal(signal.SIGINT)
    assert watch.returncode == 130


def test_release_frees_that_holder_only_and_wakes_the_next(userlock, server, connect, monkeypatch):
    monkeypatch.setattr("userlock._stores.base.PLACE_TTL", 600)
    monkeypatch.setattr("userlock._stores.base.KEEP_ALIVE", 600)
    locks = connect(server.url, lease=600, wait=100)
    with Holder(locks, resources={"mail"}) as bystander, Holder(locks, resources={"bag"}) as stuck:
        waiter = Task(visit, locks, resources={"bag"})
        wait_until_queued(locks, USER)
        until(server.listeners)
        command = ["release", "--holder", locks.inspect(USER).holders[1].id, "KR:1024"]
        result = userlock(*command, "--url", server.url)
        assert (result.status, "may still be running" in result.err) == (0, True)
        assert waiter.result().fence
        again = userlock(*command, "--url", server.url)
        assert (again.status, "does not hold" in again.err) == (1, True)
    assert (stuck.lease.lost, bystander.lease.lost) == (True, False)


def test_status_and_list_show_a_grace(userlock, own_server):
    own_server.restart()
    where = ["--url", own_server.url, "--grace", 600]
    assert "grants no lock for another" in userlock("list", *where).err
    assert "grants no lock for another" in userlock("status", "KR:1", *where).out
    assert 500 < json.loads(userlock("status", "KR:1", "--json", *where).out)["grace"] < 700


@pytest.mark.parametrize("typed", ["KR:022", "KR:22"])
def test_release_follows_both_spellings_of_a_number(userlock, server, connect, typed):
    locks, user = connect(server.url, lease=60), ("KR", "022")
    with Holder(locks, user, shared=True) as first, Holder(locks, user, shared=True) as second:
        state = json.loads(userlock("status", typed, "--json", "--url", server.url).out)
        _, stuck = state["holders"]
        assert userlock("release", "--holder", stuck["id"], typed, "--url", server.url).status == 0
        first.leave()
        until(lambda: is_free(locks, ("KR", 22)))
        if typed == "KR:022":
            assert is_free(locks, user)
    assert (first.lease.lost, second.lease.lost) == (False, True)


def test_another_services_lock_is_not_released(userlock, server):
    server.client.set(KEY, "theirs", px=60_000)
    assert userlock("release", "--holder", "foreign", "KR:1024", "--url", server.url).status == 1
    assert server.client.get(KEY) == b"theirs"


def test_one_node_of_a_cluster_is_not_taken_for_all_of_it(userlock, shared_cluster):
    for verb in ("list", "doctor"):
        result = userlock(verb, "--url", shared_cluster.servers[0].url)
        assert (result.status, "redis+cluster://" in result.err) == (1, True)


def test_a_quorum_is_listed_with_a_minority_down(userlock, tmp_path, connect):
    with Fleet(tmp_path, 3) as fleet, connect(fleet.url).hold(USER):
        fleet.servers[0].stop()
        result = userlock("list", "--url", fleet.url)
        assert (result.status, "KR:1024" in result.out, "warning" in result.err) == (0, True, True)
        fleet.servers[1].stop()
        assert userlock("list", "--url", fleet.url).status == 1


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("status KR:1", 2, "USERLOCK_URL"),
        ("status 1024 --url URL", 2, "REGION:ID"),
        ("status URL --url URL", 2, "REGION:ID"),
        ("run GlobalUserLock:KR:1 --url URL -- true", 2, "that is a key"),
        ("status KR: --url URL", 2, "1 to 256"),
        ("status KR:1 URL", 2, "unrecognized"),
        ("release KR:1 --url URL", 2, "--holder"),
        ("run KR:1 --url URL", 2, "after --"),
        ("run --wait soon KR:1 --url URL -- true", 1, "--wait"),
        ("list --url memory://", 1, "one process"),
        ("list --url :hunter2@host", 1, "URL must be"),
        ("list --url URL", 1, "unavailable"),
        ("status KR:1 --url URL", 1, "unavailable"),
        ("doctor --url URL", 1, "unavailable"),
        ("run KR:1 --url URL -- true", 69, "unavailable"),
    ],
)
def test_an_error_is_one_line(userlock, own_server, words, status, cause):
    own_server.stop()
    result = userlock(*words.replace("URL", own_server.url.replace("//", "//:hunter2@")).split())
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert cause in result.err
    assert "hunter2" not in result.err
