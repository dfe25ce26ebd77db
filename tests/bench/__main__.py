"""Prints the tables of docs/performance.md, and saves each under .bench/ as soon as it is whole."""

import argparse
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from functools import partial
from pathlib import Path

from tests.support.fleets import Fleet
from tests.support.history import code_version, unpack
from tests.support.manual import ROOT

from .chart import draw, rounded
from .contenders import CONTENDERS
from .database import beside_0_2, checked_commits, once, whole_requests
from .growth import growth, set_ups
from .latency import double_tap_at_latency, holds_at_latency
from .overload import many_holders, many_waiters
from .workloads import CHECKOUTS, WORKLOADS, idle_waiters, interleaved

OUTPUT = ROOT / ".bench"


def peers(server, contenders, rounds, chart):
    samples = defaultdict(lambda: defaultdict(list))
    for workload in WORKLOADS:

        def measure(contender, workload=workload):
            server.client.flushall()
            return workload(contender, server)

        count = 1 if workload is idle_waiters else rounds  # it is slow, and varies little
        for contender, results in interleaved(contenders, count, measure).items():
            for figure, value in [each for result in results for each in result.items()]:
                samples[figure][contender].append(value)

    medians = {f: {c: statistics.median(v) for c, v in by.items()} for f, by in samples.items()}
    yield f"| | {' | '.join(contenders)} |\n{'|---' * (len(contenders) + 1)}|"
    for figure, by_contender in medians.items():
        ours, spread = by_contender["userlock"], samples[figure]["userlock"]
        extremes = f" ({rounded(min(spread))} to {rounded(max(spread))})" if spread[1:] else ""
        cells = [f"**{rounded(ours)}**{extremes}"]
        others = [by_contender[peer] for peer in contenders[1:]]
        cells += [f"{rounded(peer)} ({float(f'{ours / peer:.2g}'):g}\u00d7)" for peer in others]
        yield f"| {figure} | {' | '.join(cells)} |"
    if chart:
        draw(medians, chart)


PARTS = {
    part.__name__: part
    for part in [
        *(whole_requests, beside_0_2, checked_commits, once, peers, set_ups, growth),
        *(holds_at_latency, double_tap_at_latency, many_waiters, many_holders),
    ]
}


def arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--resume", action="store_true", help="print the tables that this code has saved already")
    add = parser.add_argument_group("for the part `peers`").add_argument
    add("--peers", nargs="*", choices=[*CONTENDERS][1:], default=[*CONTENDERS][1:])
    add("--against", nargs="+", default=[], metavar="COMMIT", help="as more peers")
    add("--rounds", type=int, default=3)
    add("--chart", type=Path, help="where to save an SVG chart")
    return parser.parse_args()


def main():
    given, failed = arguments(), []
    contenders = ["userlock", *given.against, *given.peers]
    parts = PARTS | {
        "peers": partial(peers, contenders=contenders, rounds=given.rounds, chart=given.chart)
    }
    saved = OUTPUT / code_version("tests/bench")
    saved.mkdir(parents=True, exist_ok=True)
    # Without cached bytecode, each of some hundred processes would take seconds to start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), 1) as fleet:
        (server,) = fleet.servers
        for number, commit in enumerate(given.against):
            CHECKOUTS[commit] = unpack(commit, Path(folder) / f"checkout-{number}")
        for name in given.only:
            path, started = saved / f"{name}.md", time.monotonic()
            try:
                if not (given.resume and path.exists()):
                    server.client.flushall()
                    path.write_text("".join(f"{line}\n" for line in parts[name](server)))
                print(path.read_text(), flush=True)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            print(f"{name} took {time.monotonic() - started:.0f} s.\n", file=sys.stderr)
    return f"These parts failed: {' '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
