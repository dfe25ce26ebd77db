"""Contract: guarded generators."""

import contextlib
import gc
import inspect
import pickle
from contextvars import Context, ContextVar

import pytest

from tests.support import OTHER, USER, is_free, until
from tests.support.actors import Task, visit
from tests.support.decorators import passing_through
from userlock import LockTimeout, LockUsageError, User, UserLock
from userlock.adapter import Rule, Turn


@pytest.fixture
def locks(url, connect):
    return connect(url, region="KR", identify=lambda: USER)


@pytest.mark.parametrize("wrap", [lambda f: f, passing_through], ids=["plain", "hidden"])
def test_a_generator_holds_while_iterated_and_its_caller_is_a_stranger(locks, wrap):
    @locks.guard
    @wrap
    def stream():
        yield locks.require(USER).locked
        yield visit(locks, wait=0).fence == locks.current().fence

    items = stream()
    assert is_free(locks)
    assert next(items) is True
    assert locks.current() is None
    with pytest.raises(LockTimeout):
        visit(locks, wait=0)
    assert Task(list, items).result() == [True]
    assert is_free(locks)


def test_a_generator_keeps_its_protocol(locks):
    @locks.guard
    @locks.guard(user=lambda: OTHER)
    def talk():
        try:
            yield (yield "hello")
        except KeyError:
            yield locks.require(USER).locked and locks.require(OTHER).locked
        return "bye"

    assert inspect.isgeneratorfunction(talk)
    assert talk.__name__ == "talk"
    generator = talk()
    assert [next(generator), generator.send(5), generator.throw(KeyError())] == ["hello", 5, True]
    with pytest.raises(StopIteration, match="bye"):
        next(generator)


def test_a_generators_user_is_found_when_it_is_called(locks):
    session = {"user": USER}

    @locks.guard(user=lambda: session.get("user"))
    def stream():
        yield locks.current().user

    items = stream()
    session.clear()
    assert list(items) == [User(*USER)]


def test_a_generator_reenters_its_callers_hold_and_outlives_it(locks):
    @locks.guard(wait=0)
    def stream():
        while True:
            yield locks.current().locked

    items = stream()
    with locks.hold(USER):
        assert next(items)
    assert next(items)
    assert not is_free(locks)
    items.close()
    assert is_free(locks)


def test_a_dropped_generator_releases(locks):
    items = locks.guard(lambda: (yield))()
    next(items)
    del items
    assert is_free(locks)


def test_a_collected_generator_cleans_up_as_the_owner(locks):
    saved = []

    @locks.guard
    def stream(cycle):
        try:
            yield
        finally:
            saved.append(visit(locks, wait=0).fence)

    gc.collect()
    cycle = []
    cycle.append(stream(cycle))
    next(cycle[0])
    del cycle
    gc.collect()
    assert len(saved) == 1
    until(lambda: is_free(locks))


def test_another_context_is_a_stranger_during_a_clean_up(locks):
    seen = []

    @locks.guard
    def stream():
        try:
            yield
        finally:
            seen.extend([locks.current().user, Context().run(locks.current)])

    for _ in stream():
        break
    assert seen == [User(*USER), None]


def test_a_collected_turn_keeps_its_lock_until_its_body_has_cleaned_up(locks):
    seen = []

    def body():
        try:
            yield
        finally:
            seen.append(locks.require(USER).locked)

    gc.collect()
    with Turn() as turn:
        turn.take(locks, Rule("request"), lambda: USER)
        cycle = [turn.cover(body())]
    next(cycle[0])
    cycle.append(cycle)
    del cycle, turn
    gc.collect()
    assert seen == [True]
    until(lambda: is_free(locks))


def test_a_dropped_generator_cleans_up_in_the_context_that_drops_it(locks):
    span = ContextVar("span", default=None)

    @locks.guard
    def stream():
        outer = span.set("streaming")
        try:
            yield
        finally:
            span.reset(outer)

    for _ in stream():
        break
    assert span.get() is None


def test_a_turn_that_a_clean_up_leaves_open_is_still_owned(locks):
    turns = []

    @locks.guard
    def stream():
        try:
            yield
        finally:
            turns.append(Turn())
            turns[0].take(locks, Rule("request"), lambda: OTHER)

    for _ in stream():
        break
    assert locks.current() is turns[0].leases[0]
    turns[0].end()


def test_a_function_that_returns_a_generator_keeps_its_lock_without_a_gap(locks):
    @locks.guard
    def buy():
        fence = locks.current().fence
        return (locks.require(USER).fence == fence for _ in range(2))

    receipt = buy()
    with pytest.raises(LockTimeout):
        visit(locks, wait=0)
    assert Task(list, receipt).result() == [True, True]
    assert is_free(locks)
    buy()
    assert is_free(locks)


def test_a_function_that_released_early_returns_its_generator_unlocked(locks):
    @locks.guard
    def download():
        locks.current().release()
        return (is_free(locks) for _ in range(1))

    assert list(download()) == [True]


def test_generators_that_share_a_hold_cannot_run_on_different_threads(locks):
    stream = locks.guard(lambda: (yield from range(3)))
    first, second = stream(), stream()
    with locks.hold(USER):
        assert [next(first), next(second)] == [0, 0]
    with pytest.raises(LockUsageError, match="shares its hold"):
        Task(list, first).result()
    assert Task(list, second).result() == [1, 2]
    assert is_free(locks)


def test_a_context_manager_is_refused(locks):
    transaction = locks.guard(contextlib.contextmanager(lambda: (yield)))
    with pytest.raises(LockUsageError, match="use hold"):
        transaction()


@UserLock("memory://").guard(user="user")
def export(user):
    yield


def test_a_guarded_generator_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(export)) is export
