"""In OBSERVE and OFF a handler works unchanged, and its leases say what they hold."""

import asyncio

import pytest

from tests.support import OTHER, USER, is_free
from tests.support.actors import Holder, Task, visit
from userlock import LockTimeout, LockUsageError


@pytest.mark.parametrize("mode", ["observe", "off", lambda *_: "off"])
def test_holds_in_asyncio_tasks_run(server, connect, caplog, mode):
    locks = connect(server.url, mode=mode)

    async def handler():
        with locks.hold(None), locks.hold(USER) as lease:
            await asyncio.sleep(0)
            assert locks.require(USER) is lease
            return lease.locked

    async def both():
        return await asyncio.gather(handler(), handler())

    assert asyncio.run(both()) == [mode == "observe", False]
    assert ("enforcing would fail" in caplog.text, is_free(locks)) == (True, True)


def test_a_hook_that_enforces_refuses_a_hold_in_an_asyncio_task(connect):
    async def handler():
        visit(connect("memory://", mode=lambda *_: "enforce"))

    with pytest.raises(LockUsageError, match="asyncio"):
        asyncio.run(handler())


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_another_thread_may_resume_a_generator_that_shares_its_hold(connect, mode):
    locks = connect("memory://", mode=mode)

    @locks.guard(user=lambda: USER)
    def items():
        yield from "ab"

    with locks.hold(USER):
        assert next(started := items()) == "a"
        assert Task(list, started).result() == ["b"]


def test_a_lease_that_asks_for_more_than_is_held_is_not_locked(server, connect):
    locks = connect(server.url, mode="observe")
    with locks.hold(USER, resources={"mail"}) as outer, locks.hold(USER) as wider:
        with locks.hold(USER, resources={"mail"}) as same:
            assert (outer.locked, wider.locked, same.locked) == (True, False, True)
        assert repr(wider).endswith(" unlocked>")


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_a_lease_without_the_lock_says_so(server, connect, mode):
    with Holder(connect(server.url)), connect(server.url, mode=mode).hold(USER) as lease:
        assert repr(lease).endswith(" unlocked>")


@pytest.mark.parametrize(("outer", "inner"), [(USER, USER), (USER, OTHER), (OTHER, USER)])
def test_a_lock_enforces_inside_another_that_is_off(server, connect, outer, inner):
    off, strict = connect(server.url, mode="off"), connect(server.url)
    with off.hold(outer):
        with Holder(strict, inner), pytest.raises(LockTimeout):
            visit(strict, inner, wait=0.01)
        with strict.hold(inner) as lease, strict.hold(inner) as again:
            assert (lease.locked, again.locked) == (True, True)
            with off.hold(("KR", 3)) as third:
                assert not third.locked


def test_a_guests_hold_between_two_others_does_not_split_the_request(connect):
    answers = ["enforce", "off"]
    locks = connect("memory://", mode=lambda *_: answers.pop(0))
    with locks.hold(USER), locks.hold(locks.guest("cart")), locks.hold(OTHER) as lease:
        assert (lease.locked, answers) == (True, ["off"])
