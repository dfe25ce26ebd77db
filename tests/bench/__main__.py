"""Runs every contender on every workload, interleaved, and prints medians and ratios."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.support.fleets import Fleet
from tests.support.history import unpack

from .chart import draw, rounded
from .contenders import CONTENDERS
from .database import checked_commits, once
from .growth import STUDIES
from .latency import double_tap_at_latency, holds_at_latency
from .overload import many_holders, many_waiters
from .workloads import CHECKOUTS, WORKLOADS, interleaved


def compare(server, workloads, contenders, rounds):
    samples = defaultdict(lambda: defaultdict(list))
    for workload in workloads:

        def measure(contender, workload=workload):
            server.client.flushall()
            return workload(contender, server)

        for contender, results in interleaved(contenders, rounds, measure).items():
            for figure, value in [each for result in results for each in result.items()]:
                samples[figure][contender].append(value)
    return samples


def main():
    studies = [holds_at_latency, double_tap_at_latency, many_holders, many_waiters, *STUDIES]
    parts = {part.__name__: part for part in [*WORKLOADS, *studies, checked_commits, once]}
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", nargs="*", choices=[*CONTENDERS][1:], default=[*CONTENDERS][1:])
    parser.add_argument("--against", nargs="+", default=[], metavar="COMMIT", help="as more peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="where to save an SVG chart")
    given = parser.parse_args()
    chosen = [parts[name] for name in given.only]
    contenders = ["userlock", *given.against, *given.peers]

    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), 1) as fleet:
        (server,) = fleet.servers
        for number, commit in enumerate(given.against):
            CHECKOUTS[commit] = unpack(commit, Path(folder) / f"checkout-{number}")
        samples = compare(server, [w for w in chosen if w in WORKLOADS], contenders, given.rounds)
        medians = {f: {c: statistics.median(v) for c, v in by.items()} for f, by in samples.items()}
        if medians:
            print("| |", " | ".join(contenders), f"|\n{'|---' * (len(contenders) + 1)}|")
        for figure, by_contender in medians.items():
            ours, spread = by_contender["userlock"], samples[figure]["userlock"]
            cells = [f"**{rounded(ours)}** ({rounded(min(spread))} to {rounded(max(spread))})"]
            peers = [by_contender[peer] for peer in contenders[1:]]
            cells += [f"{rounded(peer)} ({float(f'{ours / peer:.2g}'):g}\u00d7)" for peer in peers]
            print(f"| {figure} |", " | ".join(cells), "|", flush=True)
        if given.chart:
            draw(medians, given.chart)
        for study in [each for each in chosen if each not in WORKLOADS]:
            for line in study(server):
                print(line, flush=True)


if __name__ == "__main__":
    main()
