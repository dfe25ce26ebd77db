"""More holders and waiters than any site should have."""

from .workloads import cpu_of, process


def many_holders(server):
    cpu = cpu_of(server)
    with process("bystander", "userlock", server.url) as bystander:
        bystander.hear()
        arguments = ("shared_flood", "userlock", server.url, 1000, 0.5)
        with process(*arguments, patched=True, max_waiters=1000) as flood:
            served, slowest_here = flood.hear()
        bystander.tell()
        slowest_elsewhere = bystander.hear()
    yield "| 1,000 shared holds of one user | Result |\n|---|---|"
    yield f"| Served | {served:,} |"
    yield f"| Redis CPU | {cpu_of(server) - cpu:.1f} s |"
    yield f"| Another user's slowest hold, in that process | {slowest_here * 1000:.0f} ms |"
    yield f"| The same, in another process | {slowest_elsewhere * 1000:.0f} ms |"


def many_waiters(server):
    yield "| Requests at once | Served a second: userlock | redis-py |\n|---|---|---|"
    # redis-py opens a connection for each request, and Redis accepts 10,000 by default.
    for users in (25, 100):
        rates = []
        for contender in ("userlock", "redis-py"):
            server.client.flushall()
            with process("flood", contender, server.url, users, 64, 0.002, patched=True) as flood:
                served, seconds = flood.hear()
            assert served == users * 64
            rates.append(f"{served / seconds:,.0f}")
        yield f"| 64 for each of {users} users | {' | '.join(rates)} |"
