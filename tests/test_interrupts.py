"""Contract: a KeyboardInterrupt at any point reaches the caller and leaves nothing behind."""

import itertools
import sys
import time

import pytest

from userlock import LockUsageError
from userlock._local import table
from userlock._runtime import native
from userlock._stores import base

from .support import OTHER, USER, is_free, until
from .support.actors import Task, visit


def press_ctrl_c():
    raise KeyboardInterrupt


class Interrupter:
    """Acts at the nth point where Python runs signal handlers: as a call starts or C returns."""

    def __init__(self, nth, action=press_ctrl_c):
        self._countdown = nth
        self._action = action
        self._test_frame = sys._getframe(1)
        self.fired = False

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and self._is_under_test(frame):
            self._countdown -= 1
            if self._countdown == -1:
                self.fired = True
                self._action()

    def _is_under_test(self, frame):
        # Ours or redis-py's, in the test's own greenlet, and not in a finalizer, which
        # Python lets nothing escape from.
        if not frame.f_globals["__name__"].startswith(("userlock", "redis.connection")):
            return False
        while frame is not None and frame.f_code.co_name not in ("__del__", "inspect"):
            if frame is self._test_frame:
                return True
            frame = frame.f_back
        return False


def interrupt_everywhere(request, check):
    """Run `request` once for each point, and `check` after each run."""
    for nth in itertools.count():
        interrupter = Interrupter(nth)
        kept = None  # a traceback keeps its frames alive, so clean-up can't count on their end
        try:
            sys.setprofile(interrupter)
            request()
        except KeyboardInterrupt as error:
            kept = error
        finally:
            sys.setprofile(None)
        assert interrupter.fired == (kept is not None)
        check()
        if not interrupter.fired:
            assert nth > 50
            return


@pytest.fixture
def locks(url, connect, monkeypatch):
    # Nothing may go away by expiring.
    monkeypatch.setattr(base, "PLACE", 600)
    locks = connect(url, lease=600, max_hold=None)
    visit(locks)
    return locks


def assert_nothing_is_left(locks):
    assert locks.current() is None
    until(lambda: is_free(locks) and is_free(locks, OTHER) and not table.get()._users)
    assert base.waiting.get() == {}


def test_in_a_plain_hold(locks):
    interrupt_everywhere(lambda: visit(locks), lambda: assert_nothing_is_left(locks))


def test_in_a_guard_of_two_users_that_reenters_and_releases_early(locks):
    @locks.guard(user=lambda: USER, also=lambda: [OTHER])
    def gift():
        visit(locks)
        locks.current().release()

    interrupt_everywhere(gift, lambda: assert_nothing_is_left(locks))


def test_in_a_guarded_generator(locks):
    stream = locks.guard(user=lambda: USER)(lambda: (yield))
    interrupt_everywhere(lambda: list(stream()), lambda: assert_nothing_is_left(locks))


def test_in_an_inner_hold_the_outer_one_is_unharmed(locks):
    with locks.hold(USER) as outer:

        def check():
            assert locks.current() is outer
            assert outer.locked
            assert outer._hold.levels == {outer}

        interrupt_everywhere(lambda: [visit(locks), visit(locks)], check)


def test_while_waiting_and_during_the_hand_over(locks, url, connect):
    blockers = []

    def let_in(_):
        Task(blockers[-1].release).result()
        return 0

    def block():
        blockers.append(Task(locks.hold(USER).__enter__).result())

    def check():
        blockers[-1].release()
        assert_nothing_is_left(locks)
        block()

    waiting = connect(url, lease=600, max_hold=None, retry_wait=let_in)
    block()
    interrupt_everywhere(lambda: visit(waiting), check)
    blockers[-1].release()


def test_callers_that_share_the_connection_get_their_own_replies(locks):
    stopped = []

    def bystander(number):
        fence = 0
        while not stopped:
            with locks.hold(("US", number), wait=0) as lease:
                assert locks.inspect(("US", number)).holders[0].label.endswith("bystander")
                time.sleep(0.0005)  # under gevent, the memory store would never let others run
            assert lease.fence > fence
            assert not lease.lost
            fence = lease.fence

    bystanders = [Task(bystander, number) for number in range(3)]
    try:
        interrupt_everywhere(lambda: visit(locks), lambda: until(lambda: is_free(locks)))
    finally:
        stopped.append(True)
        for task in bystanders:
            task.result()


def test_a_finalizer_that_uses_the_lock_at_any_point_hangs_nothing(locks):
    third = ("US", 4)  # on the same shard of a cluster as USER
    outcomes = set()

    def finalize():
        dropped.release()
        try:
            outcomes.add(bool(visit(locks, third).fence))
        except LockUsageError as error:
            outcomes.add("finalizers" in str(error) and "refused")

    for nth in itertools.count():
        dropped = Task(locks.hold(OTHER).__enter__).result()
        interrupter = Interrupter(nth, finalize)
        try:
            sys.setprofile(interrupter)
            visit(locks)
        finally:
            sys.setprofile(None)
        dropped.release()
        assert_nothing_is_left(locks)
        if not interrupter.fired:
            break
    assert outcomes == {True, "refused"}


def test_a_finalizer_on_a_background_thread_cannot_make_it_wait(locks):
    outcomes = []

    def finalize():
        dropped.release()
        with pytest.raises(LockUsageError, match="finalizers"):
            visit(locks)
        outcomes.append("refused")

    dropped = Task(locks.hold(OTHER).__enter__).result()
    native.start_thread(finalize)
    until(lambda: outcomes)
    assert_nothing_is_left(locks)
