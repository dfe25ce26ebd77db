"""A process of the release 0.2 runs beside one of this code."""

import pickle
import subprocess
import sys

import pytest

from tests.support import KEY, USER, until, until_queued
from tests.support.actors import Holder, visit
from tests.support.history import RELEASE_0_2, unpack
from userlock import LockTimeout
from userlock._stores import base


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack(RELEASE_0_2, tmp_path_factory.mktemp("released"))


@pytest.fixture
def start(run, released):
    def start(name, *arguments, is_old):
        settings = {"path": released} if is_old else {}
        probe = run("where_from", **settings).hear()
        assert probe.startswith(str(released)) == is_old
        program = run(name, *arguments, **settings)
        assert program.hear() == "ready"
        return program

    return start


def test_they_exclude_each_other(start, server):
    fleet = [start("add_gold", server.url, True, 5, 10, is_old=old) for old in (True, False) * 2]
    for program in fleet:
        program.tell()
    updates = sorted(update for program in fleet for update in program.hear())
    assert [gold for gold, _ in updates] == list(range(200))
    assert [fence for _, fence in updates] == sorted({fence for _, fence in updates})


def test_they_queue_behind_each_other(start, server, connect):
    locks = connect(server.url)
    fleet = [start("requests_on_demand", server.url, {"wait": 60}, is_old=o) for o in (True, False)]
    with locks.hold(USER):
        for number in range(8):
            fleet[number % 2].tell({"label": str(number)})
            until_queued(locks, number + 1)
    until(lambda: server.client.llen("entered") == 8)
    assert [int(label) for label in server.client.lrange("entered", 0, -1)] == list(range(8))


def test_they_wake_each_other(start, server, connect, monkeypatch):
    """Neither asks again by itself in time, so only a wake-up can let it in."""
    monkeypatch.setattr(base, "PLACE_TTL", 600)
    monkeypatch.setattr(base, "POLL", 600)
    locks = connect(server.url, lease=600, wait=100)
    old = start("woken_only", server.url, is_old=True)
    with locks.hold(USER):
        old.tell()
        until_queued(locks)
        until(lambda: server.listeners() == 1)
    assert old.hear() == "holding"

    new = Holder(locks)
    until_queued(locks)
    until(lambda: server.listeners() == 2)
    old.tell()
    new.entered().leave()


def test_the_old_release_respects_a_reclaimed_lock_and_enters_after_it(start, own_server, connect):
    old = start("hold_on_demand", own_server.url, {"wait": 60}, is_old=True)
    locks = connect(own_server.url, grace=600)
    with locks.hold(USER) as lease:
        own_server.restart()
        until(lambda: own_server.client.exists(KEY))
        old.tell("enter")
        until_queued(locks)
    assert old.hear()["fence"] > lease.fence and not lease.lost


def test_they_read_each_others_pickled_errors(released, connect):
    locks = connect("memory://")
    with Holder(locks, label="export"), pytest.raises(LockTimeout) as caught:
        visit(locks, wait=0)
    script = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"
    command, sent = [sys.executable, "-c", script], pickle.dumps(caught.value)
    returned = pickle.loads(subprocess.check_output(command, input=sent, cwd=released))
    assert returned.holders[0].label == "export"
