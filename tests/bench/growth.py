"""userlock alone: how its costs grow, what it takes of Redis, and what each set-up adds."""

import statistics
import time
from contextlib import ExitStack
from itertools import pairwise

from tests.support.fleets import ClusterFleet, Fleet, SentinelFleet

from .contenders import LEASE
from .workloads import cpu_of, on_one_core, process, side_by_side, take_turns, time_of


def growth(server):
    yield "| Growth | Result |\n|---|---|"
    for study in (many_leases, long_queues, many_different_users, redis_cpu):
        server.client.flushall()
        yield from (f"| {what} | {result} |" for what, result in study(server))


def many_leases(server):
    for users, seconds in ((0, 1), (10_000, LEASE + 1)):
        arguments = ("hoard", "userlock", server.url, users, seconds)
        with on_one_core(server), process(*arguments) as hoarder:
            hoarder.hear()
            keys = list(server.client.scan_iter("*KR:99*", count=1000)) if users else []
            in_redis = sum(map(server.client.memory_usage, keys)) / max(len(keys) / 2, 1)
            hoarder.tell()
            found = hoarder.hear()
        lost = f", and {found['lost']} of them were lost in {seconds} s" if users else ""
        yield f"A hold while {users:,} leases are held", f"{found['cost'] * 1e6:.0f} µs{lost}"
    yield "A held lease", f"{found['size']:,.0f} B in the process, and {in_redis:.0f} B in Redis"


def long_queues(server):
    for length in (64, 640):
        cpu = cpu_of(server)
        turns, _ = take_turns("userlock", server, length // 4, 3, max_waiters=length)
        turns.sort(key=lambda turn: turn[1])
        gap = statistics.mean(later[1] - earlier[2] for earlier, later in pairwise(turns))
        cost = (cpu_of(server) - cpu) / len(turns)
        yield (
            f"A hand-over in a queue of {length}",
            f"{gap * 1000:.1f} ms on average, and {cost * 1000:.2f} ms of Redis CPU a hold",
        )


def many_different_users(server, users=20_000):
    empty = server.client.info("memory")["used_memory"]
    with on_one_core(server), process("churn", "userlock", server.url, users) as churner:
        before, after = churner.hear()
    each = (server.client.info("memory")["used_memory"] - empty) / server.client.dbsize()
    time.sleep(LEASE + 1)
    left = len(server.client.keys("*KR:*"))
    yield (
        f"{users:,} different users",
        f"{before:,} live memory blocks in the process before, and {after:,} after. Redis kept "
        f"{each:.0f} B for each, and had {left:,} of their keys {LEASE + 1} s later",
    )


def redis_cpu(server):
    def cost_of(work):
        holds, cpu = server.calls("del"), cpu_of(server)
        work()
        each = (cpu_of(server) - cpu) / (server.calls("del") - holds)
        return f"{each * 1e6:.0f} µs, so one core carries {round(1 / each, -2):,.0f} holds a second"

    with process("alone", "userlock", server.url) as caller:
        yield "Redis CPU for a lone caller's hold", cost_of(lambda: time_of(caller, 2))
    with process("crowd", "userlock", server.url, 200, 2, patched=True) as crowd:
        yield "The same, when 200 greenlets share the connection", cost_of(crowd.hear)


def set_ups(server):
    with ExitStack() as stack:
        sentinel = stack.enter_context(SentinelFleet(server.folder, replicas=2, sentinels=3))
        targets = {
            "One server": (server.url, 0),
            "Sentinel": (sentinel.url, 0),
            "Sentinel with `replicas=1`": (sentinel.url, 1),
            "Cluster": (stack.enter_context(ClusterFleet(server.folder)).url, 0),
            "`Quorum` of three": (stack.enter_context(Fleet(server.folder, 3)).url, 0),
        }
        times = side_by_side(
            {
                name: process("alone", "userlock", url, replicas=replicas)
                for name, (url, replicas) in targets.items()
            },
            rounds=10,
        )
    yield "| Set-up | µs a hold |\n|---|---|"
    yield from (f"| {name} | {seconds * 1e6:,.0f} |" for name, seconds in times.items())
