"""userlock alone: how its costs grow, what it takes of Redis, and what each set-up adds."""

import statistics
import time
from itertools import pairwise

from tests.support.fleets import ClusterFleet, Fleet, SentinelFleet

from .workloads import cpu_of, on_one_core, process, take_turns


def many_leases(server):
    for users in (0, 1000, 10_000):
        server.client.flushall()
        with on_one_core(server), process("hoard", "userlock", server.url, users, 16) as hoarder:
            hoarder.hear()
            keys = list(server.client.scan_iter("*KR:99*")) if users else []
            in_redis = sum(map(server.client.memory_usage, keys)) / max(len(keys) / 2, 1)
            hoarder.tell()
            found = hoarder.hear()
        sizes = f", {found['size']:,.0f} B a lease here and {in_redis:.0f} B in Redis" * bool(users)
        cost = f"{found['cost'] * 1e6:.0f} µs a hold"
        yield f"{users:,} leases held: {cost}, {found['lost']} lost{sizes}"


def long_queues(server):
    for length in (64, 640):
        cpu = cpu_of(server)
        turns, _ = take_turns("userlock", server, length // 4, 6, max_waiters=length)
        turns.sort(key=lambda turn: turn[1])
        gaps = [later[1] - earlier[2] for earlier, later in pairwise(turns)]
        yield (
            f"A queue of {length}: hand-over median {statistics.median(gaps) * 1e6:.0f} µs, mean "
            f"{statistics.mean(gaps) * 1e6:.0f} µs; Redis CPU "
            f"{(cpu_of(server) - cpu) / len(turns) * 1e6:.0f} µs a hold"
        )


def a_million_users(server):
    server.client.flushall()
    empty = server.client.info("memory")["used_memory"]
    with on_one_core(server), process("churn", "userlock", server.url, 10**6) as churner:
        before, after = churner.hear()
    keys = server.client.dbsize()
    each = (server.client.info("memory")["used_memory"] - empty) / keys
    time.sleep(20)
    yield (
        f"A million users: {before:,} live memory blocks before and {after:,} after. Redis then "
        f"had {keys:,} fences of {each:.0f} B, and {server.client.dbsize():,} keys 20 s later"
    )


def redis_cpu(server):
    for name, role, arguments in (("unshared", "alone", [3]), ("shared", "crowd", [200, 3])):
        holds, cpu = server.calls("del"), cpu_of(server)
        with process(role, "userlock", server.url, *arguments, patched=role == "crowd") as caller:
            if caller.hear() == "ready":
                caller.tell()
                caller.hear()
        each = (cpu_of(server) - cpu) / (server.calls("del") - holds)
        yield f"Redis CPU, {name} round trips: {each * 1e6:.1f} µs a hold, {1 / each:,.0f} a core"


def set_ups(server):
    fleets = {
        "one server": (lambda: Fleet(server.folder, 1), 0),
        "Sentinel": (lambda: SentinelFleet(server.folder, replicas=2, sentinels=3), 0),
        "Sentinel, replicas=1": (lambda: SentinelFleet(server.folder, replicas=2, sentinels=3), 1),
        "Cluster": (lambda: ClusterFleet(server.folder), 0),
        "Quorum": (lambda: Fleet(server.folder, 3), 0),
    }
    for name, (make, replicas) in fleets.items():
        with make() as fleet:
            time.sleep(17 if name == "Quorum" else 0)  # until its servers are out of quarantine
            costs = []
            for _ in range(5):
                with process("alone", "userlock", fleet.url, 1, replicas=replicas) as caller:
                    caller.hear()
                    caller.tell()
                    costs.append(caller.hear())
        yield f"One caller on {name}: {statistics.median(costs) * 1e6:.0f} µs a hold"


STUDIES = [many_leases, long_queues, a_million_users, redis_cpu, set_ups]
