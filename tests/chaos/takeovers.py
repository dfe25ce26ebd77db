"""Times each way in which a new primary takes over, with default settings, and the watch's cost."""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import USER, until
from tests.support.actors import Program
from tests.support.fleets import Fleet
from tests.support.takeovers import TAKEOVERS, restart_empty
from userlock import UserLock

ROUNDS = 5
WATCHED_FOR = 10


@contextmanager
def program(url):
    running = Program("hold_on_demand", url, {"on_unavailable": "retry"})
    try:
        running.hear()
        yield running
    finally:
        running.kill()


def ask(running, order):
    running.tell(order)
    return running.hear()


def take_over(fault, folder, phase):
    """The seconds from the takeover until the reclaim, and until a new request has the lock."""
    with TAKEOVERS[fault](folder) as (url, strike), program(url) as holder, program(url) as rival:
        for order in ("enter", "leave"):  # so that the rival has a connection to the old primary
            ask(rival, order)
        ask(holder, "enter")
        time.sleep(0.5 + phase)
        strike()
        struck_at = time.monotonic()
        rival.tell("enter")
        reclaimed_at = until(lambda: ask(holder, "look")["at"].get("reclaimed"))
        assert not ask(holder, "leave")["lost"]
        return max(reclaimed_at - struck_at, 0), rival.hear()["at"]["acquired"] - struck_at


def watch_and_reclaim(folder, holds):
    """Redis's commands and both sides' CPU ms for each second, and the seconds to reclaim all."""
    with Fleet(folder, 1) as fleet, ExitStack() as stack:
        (server,), kinds = fleet.servers, []
        locks = UserLock(fleet.url, lease=100, on_event=lambda event: kinds.append(event.kind))
        stack.enter_context(locks)
        for number in range(holds):
            stack.enter_context(locks.hold((USER[0], number)))
        time.sleep(1)

        def totals():
            about = server.client.info()
            server_cpu = about["used_cpu_sys"] + about["used_cpu_user"]
            return about["total_commands_processed"], server_cpu * 1000, time.process_time() * 1000

        before = totals()
        time.sleep(WATCHED_FOR)
        costs = [(new - old) / WATCHED_FOR for old, new in zip(before, totals(), strict=True)]
        restart_empty(server)
        struck_at = time.monotonic()
        until(lambda: len(kinds) >= 2 * holds)
        assert kinds.count("reclaimed") == holds
        return [*costs, time.monotonic() - struck_at]


def spread(values):
    return f"{statistics.median(values):.2f} s ({min(values):.2f} to {max(values):.2f})"


def main(words):
    """Only the faults whose names have one of `words` are timed, if any are given."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("| Fault | Until the reclaim | Until a new request enters |\n|---|---|---|")
        for fault in [f for f in TAKEOVERS if not words or any(word in f for word in words)]:
            times = [take_over(fault, folder, n / ROUNDS / 4) for n in range(ROUNDS)]
            reclaims, stalls = zip(*times, strict=True)
            print(f"| {fault} | {spread(reclaims)} | {spread(stalls)} |", flush=True)
        if not words or "watch" in words:
            print(
                "\n| Holds | Commands | Redis's CPU | The process's CPU | Until all are reclaimed |"
            )
            print("|---" * 5 + "|")
            for holds in (0, 1, 1000, 10_000):
                commands, theirs, ours, seconds = watch_and_reclaim(folder, holds)
                cells = f"{commands:.1f} | {theirs:.1f} ms | {ours:.1f} ms | {seconds:.2f} s"
                print(f"| {holds:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
