"""Exclusion, order and death across real processes."""

import signal
import threading
import time

import pytest

from tests.support import PATIENCE, USER, certificate_in, is_free, until, until_queued
from tests.support.actors import Holder, visit
from tests.support.server import free_port
from userlock._stores.base import PLACE_TTL


@pytest.fixture
def locks(server, connect):
    return connect(server.url)


def start_fleet(run, *arguments):
    """Two processes of threads and two of greenlets."""
    fleet = [run(*arguments, patched=patched) for patched in (False, True, False, True)]
    assert [program.hear() for program in fleet] == ["ready"] * 4
    return fleet


def add_gold(run, server, *, locked):
    fleet = start_fleet(run, "add_gold", server.url, locked, 5, 10)
    for program in fleet:
        program.tell()
    return [update for program in fleet for update in program.hear()]


def test_no_update_is_lost_and_fences_follow_the_updates(run, server):
    updates = sorted(add_gold(run, server, locked=True))
    assert [gold for gold, _ in updates] == list(range(200))
    fences = [fence for _, fence in updates]
    assert fences == sorted(set(fences))


def test_the_same_run_without_the_lock_loses_updates(run, server):
    add_gold(run, server, locked=False)
    assert int(server.client.get("gold")) < 200


def test_requests_enter_in_arrival_order(run, server, locks):
    fleet = start_fleet(run, "requests_on_demand", server.url, {"wait": 60})
    with locks.hold(USER):
        for number in range(16):
            fleet[number * 3 % 4].tell({"label": str(number)})
            until_queued(locks, number + 1)
    until(lambda: server.client.llen("entered") == 16)
    assert [int(label) for label in server.client.lrange("entered", 0, -1)] == list(range(16))


def test_a_killed_holder_blocks_its_user_for_one_lease(run, server, locks):
    program = run("requests_on_demand", server.url, {"lease": 1})
    program.tell({"label": "doomed", "stay": True})
    assert [program.hear(), program.hear()] == ["ready", "holding"]
    assert locks.inspect(USER).holders[0].pid == program.process.pid
    program.kill()
    assert locks.inspect(USER).holders
    assert visit(locks).fence


def test_killed_waiters_expire_together(run, server, locks):
    program = run("requests_on_demand", server.url, {"wait": 60})
    with Holder(locks):
        for number in range(30):
            program.tell({"label": str(number)})
        until_queued(locks, 30)
        program.kill()
        killed_at = time.time()
    # The dead head has a reservation, which ends with its place like all the others.
    assert visit(locks, wait=15).fence  # one after another, they would take a minute
    assert time.time() - killed_at > PLACE_TTL / 2
    assert not server.client.exists("entered")


def test_a_forked_child_owns_nothing_and_frees_nothing(run, server):
    program = run("fork_in_a_hold", server.url)
    assert program.hear() == {
        "locked": False,
        "current": None,
        "require": "LockUsageError",
        "same user": "LockTimeout",
        "other user": "ok",
    }
    assert program.hear() == {
        "locked": True,
        "holder and waiter are ours": [True, True],
        "waiter ran here": True,
    }
    program.finish()


@pytest.mark.parametrize(
    ("used_before", "patch"),
    [(False, True), (True, True), (False, False)],
    ids=["built before the patch", "used before the patch", "never patched"],
)
def test_greenlets_exclude_each_other(run, url, used_before, patch):
    program = run("patch_late", url, used_before, patch, patched=False)
    assert program.hear() == 30
    program.finish()


def test_ctrl_c_gives_up_the_place_before_the_process_ends(run, server, locks):
    with Holder(locks):
        program = run("interrupted_waiter", server.url)
        until_queued(locks)
        program.process.send_signal(signal.SIGINT)
        program.finish()
        assert locks.inspect(USER).waiters == []


def test_ctrl_c_ends_a_wait_also_if_another_thread_receives_it(run, server, locks):
    with Holder(locks):
        program = run("interrupted_waiter", server.url, "in another thread")
        program.finish()
        assert locks.inspect(USER).waiters == []


def test_running_out_of_file_descriptors_is_no_outage_and_no_crash(run, server):
    program = run("out_of_descriptors", server.url)
    assert [program.hear(), program.hear()] == ["unavailable", {"locked": True}]
    program.finish()


@pytest.mark.parametrize("order", ["patch, import", "import, patch"])
def test_eventlet_works_or_is_refused_by_name(run, server, order):
    pytest.importorskip("eventlet")
    outcome = run("under_eventlet", server.url, order, patched=False).hear()
    assert outcome == 10 if order == "patch, import" else "before eventlet.monkey_patch" in outcome


def test_a_signal_handler_that_raises_never_jams_the_process(run, server):
    program = run("signal_storm", server.url, patched=False)
    assert program.hear() > 100
    program.finish()


def test_other_threads_are_served_while_a_signal_handler_waits_for_them(run, proxy, locks):
    may_answer = threading.Event()
    program = run("joining_signal_handler", proxy.url, patched=False)
    assert program.hear() == "connected"
    proxy.rewrite_reply = lambda reply: may_answer.wait(PATIENCE) and reply
    program.tell()
    until(lambda: locks.inspect(("KR", 1)).holders)
    program.process.send_signal(signal.SIGUSR1)
    assert program.hear() == "in the handler"
    may_answer.set()
    assert program.hear() == {"served": True}
    program.finish()


def test_logging_the_stack_of_a_lost_lock_never_deadlocks_the_interpreter(run, server):
    program = run("loss_amid_garbage", server.url)
    assert program.hear() == {"still collects": True}
    program.finish()


@pytest.mark.parametrize("stream", ["guarded", "older_than_its_cycle", "covered"])
def test_collecting_a_stream_at_any_point_of_a_hold_harms_nothing(run, stream):
    counts = run("collect_amid_a_hold", stream).hear()
    assert counts == {"hidden": 0, "cleaned_up": 100}


def test_a_finalizer_that_begins_a_transaction_does_not_prolong_unchecked(run):
    assert run("collect_as_unchecked_ends").hear() == [False] * 20


def test_a_hold_that_the_last_collection_ends_is_released(run, server, locks):
    program = run("collect_at_exit", server.url, patched=False)
    assert program.hear() is True
    program.finish()
    assert is_free(locks)


def test_a_waiter_polls_once_the_background_threads_have_stopped(run, server):
    program = run("wait_at_exit", server.url)
    assert [program.hear(), program.hear()] == [{"slept until the deadline": False}] * 2
    program.finish()


def test_greenlets_without_the_patch_and_a_host_name(run, server):
    program = run("patch_late", f"redis://localhost:{server.port}", False, False, patched=False)
    assert program.hear() == 30


def test_eventlet_over_tls(run, start_server, tmp_path):
    pytest.importorskip("eventlet")
    certificate, port = certificate_in(tmp_path), free_port()
    files = ["--tls-cert-file", certificate, "--tls-key-file", certificate]
    start_server("--tls-port", port, "--tls-auth-clients", "no", *files)
    url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}"
    assert run("under_eventlet", url, "patch, import", patched=False).hear() == 10
