"""`userlock.testing` and the pytest plugin."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import OTHER, SHORT_LEASE, USER, is_free, until, was_granted
from tests.support.actors import Holder, Task, visit
from tests.support.manual import TESTING, examples_in
from userlock import Decision, LockLost, LockTimeout, LockUnavailable, LockUsageError
from userlock.testing import assert_runs_in_turn, held_by_other, lose, outage, wait_until_queued


def test_a_request_waits_for_a_held_lock_then_succeeds(locks):
    with ThreadPoolExecutor() as pool, held_by_other(locks, USER):
        request = pool.submit(visit, locks)
        wait_until_queued(locks, USER)
        assert not request.done()
    assert was_granted(request.result())


@pytest.mark.needs_scopes
def test_the_other_is_a_stranger_and_can_let_go_early(locks):
    with held_by_other(locks, USER, resources={"mail"}) as other:
        assert locks.current() is None
        assert visit(locks, resources={"bag"}, wait=0).fence
        with pytest.raises(LockTimeout, match="held_by_other"):
            visit(locks, wait=0)
        other.release()
        with locks.hold(USER, wait=0), pytest.raises(LockTimeout), held_by_other(locks, USER):
            pass
    with pytest.raises(LockUsageError), held_by_other(locks, None):
        pass


def test_an_outage_reaches_newcomers_waiters_and_holders_and_then_ends(locks):
    with Holder(locks, lease=SHORT_LEASE) as holder, Holder(locks, OTHER, lease=600) as leaving:
        waiter = Task(visit, locks, OTHER)
        wait_until_queued(locks, OTHER)
        with outage(locks):
            with pytest.raises(LockUnavailable):
                waiter.result()
            assert visit(locks, ("US", 1), on_unavailable=Decision.FAIL_OPEN).degraded
            leaving.leave()
            until(lambda: holder.lease.lost)
    assert was_granted(visit(locks, OTHER, wait=0))


@pytest.mark.needs_fences
def test_lose(locks):
    with locks.hold(USER) as lease:
        waiter = Task(visit, locks)
        wait_until_queued(locks, USER)
        lose(locks, USER)
        with pytest.raises(LockLost):
            lease.check()
        assert waiter.result().fence > lease.fence
        with pytest.raises(LockUsageError, match="nothing to lose"):
            lose(locks, USER)


def test_a_queue_that_stays_short_fails(locks):
    with pytest.raises(AssertionError, match="fewer than 2 requests"):
        wait_until_queued(locks, USER, 2, timeout=0.01)


def test_two_calls_take_turns(locks):
    gold = [100]

    @locks.guard(user="user")
    def buy(user, price):
        gold[0] -= price
        return gold[0]

    assert assert_runs_in_turn(locks, USER, buy, user=USER, price=30) == [70, 40]
    assert is_free(locks)


def test_two_gifts_take_turns_for_either_user(locks):
    gift = locks.guard(user=lambda: USER, also=lambda: [OTHER])(lambda: "given")
    for user in (USER, OTHER):
        assert assert_runs_in_turn(locks, user, gift) == ["given"] * 2


def overrun(locks):
    with locks.hold(USER, max_hold=0.01) as lease:
        until(lambda: lease.lost)


@pytest.mark.parametrize(
    ("handler", "error", "words"),
    [
        (lambda locks: None, AssertionError, "ran while another request held"),
        (lambda locks: visit(locks, OTHER), AssertionError, "ran while"),
        (lambda locks: visit(locks, shared=True), AssertionError, "side by side"),
        (lambda locks: overrun(locks), AssertionError, "lost its lock"),
        (lambda locks: 1 / 0, ZeroDivisionError, "zero"),
        (lambda locks: visit(locks) and 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_two_calls_that_do_not(locks, handler, error, words):
    with pytest.raises(error, match=words):
        assert_runs_in_turn(locks, USER, handler, locks)


@pytest.mark.parametrize("on_redis", [False, True])
def test_the_manuals_tests_pass_with_the_plugin(server, tmp_path, on_redis):
    (tmp_path / "test_shop.py").write_text("\n".join(examples_in(TESTING)))
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"]
    command += ["--userlock-url", server.url] * on_redis
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "5 passed" in result.stdout, result.stdout + result.stderr
    prefixes = {key.split(b":")[1] for key in server.client.scan_iter()}
    assert len(prefixes) == 4 * on_redis  # one for each test but the outage


def test_the_plugin_imports_nothing_before_a_suites_monkey_patch():
    script = (
        "import sys, pytest_userlock; sys.exit('userlock' in sys.modules or 'ssl' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
