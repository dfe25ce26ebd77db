"""Each workload runs one contender on a server, and returns its figures by name."""

import os
import statistics
import time
from contextlib import ExitStack, contextmanager

from tests.support.actors import Program
from tests.support.manual import ROOT

CHECKOUTS = {}
"""The folder of each contender that is an earlier commit of userlock."""


@contextmanager
def program(module, *words, patched=False, folder=ROOT):
    """Python imports from `folder` first, so that says which userlock it runs."""
    started = Program(f"tests.bench.{module}", *words, patched=patched, folder=folder, path=ROOT)
    try:
        yield started
    finally:
        started.kill()


def process(role, contender, url, *arguments, patched=False, **settings):
    words = (role, "userlock" if contender in CHECKOUTS else contender, url, settings, *arguments)
    return program("roles", *words, patched=patched, folder=CHECKOUTS.get(contender, ROOT))


def time_of(caller, seconds):
    """Asks a process that is in `time_on_demand`."""
    caller.tell(seconds)
    return caller.hear()


def side_by_side(programs, rounds=15, seconds=0.15):
    """The median time of each. They take short turns, so that they meet the same noise."""
    with ExitStack() as stack:
        callers = {}
        for name, each in programs.items():
            time_of(callers.setdefault(name, stack.enter_context(each)), seconds)  # to warm it up
        samples = interleaved([*callers], rounds, lambda name: time_of(callers[name], seconds))
    return {name: statistics.median(times) for name, times in samples.items()}


def cpu_of(server):
    used = server.client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


@contextmanager
def on_one_core(server):
    """The server, and the processes that are started meanwhile."""
    everywhere = os.sched_getaffinity(0)
    for pid in (0, server.pid):
        os.sched_setaffinity(pid, [min(everywhere)])
    yield
    for pid in (0, server.pid):
        os.sched_setaffinity(pid, everywhere)


def one_caller(contender, server):
    with on_one_core(server), process("alone", contender, server.url) as caller:
        time_of(caller, 0.1)
        seconds = time_of(caller, 0.5)
    return {"One caller: µs a hold": seconds * 1e6}


def hand_over(contender, url, *, patched=False, delay=0):
    """The median ms from one request's exit to the entry of the one that waits."""
    gaps = []
    with process("first_tap", contender, url, delay, patched=patched) as first:
        with process("second_tap", contender, url, patched=patched) as second:
            for _ in range(13):
                first.tell()
                first.hear()
                second.tell()
                entered = second.hear()
                first.tell()
                gaps.append(entered - first.hear())
    return statistics.median(gaps[3:]) * 1000


def double_tap(contender, server):
    return {"Double tap: ms from exit to entry": hand_over(contender, server.url)}


def double_tap_under_gevent(contender, server):
    gap = hand_over(contender, server.url, patched=True)
    return {"Double tap under gevent: ms from exit to entry": gap}


def many_users(contender, server):
    with process("crowd", contender, server.url, 200, 1, patched=True) as crowd:
        return {"200 greenlets: holds a second": crowd.hear()}


def take_turns(contender, server, greenlets, seconds, **settings):
    """Four processes on one user. Returns each turn's (asked, entered, left), and the start."""
    arguments = ("rivals", contender, server.url, greenlets, seconds, 0.002)
    with ExitStack() as stack:
        rivals = [
            stack.enter_context(process(*arguments, patched=True, **settings)) for _ in range(4)
        ]
        for rival in rivals:
            rival.hear()
        start = time.monotonic() + 0.05
        for rival in rivals:
            rival.tell(start)
        return [turn for rival in rivals for turn in rival.hear()], start


def one_hot_user(contender, server, seconds=2):
    turns, start = take_turns(contender, server, 8, seconds)
    in_use = sum(left - entered for _, entered, left in turns if left < start + seconds)
    waits = [entered - asked for asked, entered, _ in turns]
    return {
        "One hot user: % of the time in use": in_use / seconds * 100,
        "One hot user: p99 wait in ms": statistics.quantiles(waits, n=100)[98] * 1000,
    }


def idle_waiters(contender, server, seconds=5):
    with process("keep", contender, server.url, 500) as holder:
        holder.hear()
        before = server.other_clients()
        with process("wait_for", contender, server.url, 500, patched=True) as waiters:
            waiters.hear()
            cpu = cpu_of(server)
            time.sleep(seconds)
            return {
                "500 waiters: Redis CPU, ms a second": (cpu_of(server) - cpu) / seconds * 1000,
                "500 waiters: connections": server.other_clients() - before,
            }


def interleaved(contenders, rounds, measure):
    """What `measure` returns for each contender, in each round."""
    samples = {contender: [] for contender in contenders}
    for number in range(rounds):
        # Each round starts with another one, so that no drift of the machine favours any.
        first = number % len(contenders)
        for contender in [*contenders[first:], *contenders[:first]]:
            samples[contender].append(measure(contender))
    return samples


WORKLOADS = [
    one_caller,
    double_tap,
    double_tap_under_gevent,
    many_users,
    one_hot_user,
    idle_waiters,
]
