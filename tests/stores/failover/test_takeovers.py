"""Across processes, a holder keeps its lock and its fence when a primary forgets them."""

import select
import signal

import pytest

from tests.support import USER, throughout, until
from tests.support.takeovers import TAKEOVERS
from userlock import LockUnavailable

QUICK = ["one server restarts", "a name moves", "Sentinel fails over", "a shard fails over"]


def ask(program, order):
    program.tell(order)
    return program.hear()


def has_spoken(program):
    return bool(select.select([program.process.stdout], [], [], 0)[0])


@pytest.mark.parametrize(
    "fault", [pytest.param(f, marks=[] if f in QUICK else pytest.mark.slow) for f in TAKEOVERS]
)
def test_nobody_enters_beside_the_holder(fault, tmp_path, run, connect):
    settings = {"lease": 60, "wait": 60, "on_unavailable": "retry"}
    with TAKEOVERS[fault](tmp_path) as (url, strike), connect(url) as locks:
        holder, rival = [run("hold_on_demand", url, settings) for _ in range(2)]
        assert [holder.hear(), rival.hear()] == ["ready", "ready"]
        fence = ask(holder, "enter")["fence"]

        def inspect():
            try:
                return locks.inspect(USER)
            except LockUnavailable:
                return None

        # The rival gets there first: a silent primary delays the holder, or else a pause does.
        if "silent" not in fault:
            holder.process.send_signal(signal.SIGSTOP)
        strike()
        rival.tell("enter")
        until(lambda: has_spoken(rival) or ((state := inspect()) and state.waiters))
        holder.process.send_signal(signal.SIGCONT)

        until(lambda: has_spoken(rival) or not locks.inspect(USER).grace)
        throughout(0.1, lambda: not has_spoken(rival))
        state = ask(holder, "look")
        assert (state["locked"], state["fence"], "reclaimed" in state["at"]) == (True, fence, True)
        assert [each.pid for each in locks.inspect(USER).holders] == [holder.process.pid]
        assert not ask(holder, "leave")["lost"]
        assert rival.hear()["fence"] > fence
