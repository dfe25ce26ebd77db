"""More holders and waiters than any site should have."""

import statistics

from .workloads import cpu_of, interleaved, process

ROUNDS = 3


def many_holders(server):
    for _ in range(ROUNDS):
        server.client.flushall()
        cpu = cpu_of(server)
        with process("bystander", "userlock", server.url) as bystander:
            bystander.hear()
            arguments = ("shared_flood", "userlock", server.url, 1000, 0.5)
            with process(*arguments, patched=True, max_waiters=1000) as flood:
                served, slowest_here = flood.hear()
            bystander.tell()
            slowest_elsewhere = bystander.hear()
        yield (
            f"1,000 shared holds of one user: {served:,} served, {cpu_of(server) - cpu:.1f} s of "
            f"Redis CPU; another user's slowest hold took {slowest_here * 1000:.0f} ms in that "
            f"process, and {slowest_elsewhere * 1000:.0f} ms in another"
        )


def many_waiters(server):
    yield "| Requests at once | Served a second: userlock | redis-py |\n|---|---|---|"
    # redis-py opens a connection for each request, and Redis accepts 10,000 by default.
    for users in (25, 100):

        def measure(contender, users=users):
            server.client.flushall()
            with process("flood", contender, server.url, users, 64, 0.002, patched=True) as flood:
                served, seconds = flood.hear()
            assert served == users * 64
            return served / seconds

        samples = interleaved(["userlock", "redis-py"], ROUNDS, measure).values()
        ours, theirs = map(statistics.median, samples)
        yield f"| 64 for each of {users} users | {ours:,.0f} | {theirs:,.0f} |"
