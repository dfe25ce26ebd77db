"""userlock beside its closest peers, on a network that takes time."""

import statistics
from contextlib import contextmanager
from functools import partial

from .chart import rounded
from .workloads import hand_over, interleaved, process, program

ROUNDS = 3
DELAYS = (1, 50)  # in milliseconds
CALLERS = {"1 thread": 1, "64 threads": 64, "200 greenlets": 200}


@contextmanager
def delayed(server, milliseconds):
    """Gives a URL on which each round trip takes so much longer."""
    with program("delay", server.port, milliseconds / 1000) as proxy:
        yield f"redis://127.0.0.1:{proxy.hear()}/0"


def median_and_p99(url, count, seconds, contender):
    with process("callers", contender, url, count, seconds, patched=count == 200) as callers:
        times = [each * 1000 for each in callers.hear()]
    return statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[98]


def beside(ours, theirs):
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    return f"{rounded(ours)} | {rounded(theirs)} ({ours / theirs:.2f}\u00d7)"


def holds_at_latency(server):
    yield "| Delay | Callers | Median: userlock | redis-py | p99: userlock | redis-py |"
    yield "|---" * 6 + "|"
    for milliseconds in DELAYS:
        with delayed(server, milliseconds) as url:
            for name, count in CALLERS.items():
                measure = partial(median_and_p99, url, count, 0.8)
                samples = interleaved(["userlock", "redis-py"], ROUNDS, measure).values()
                medians, tails = zip(*[zip(*each, strict=True) for each in samples], strict=True)
                yield f"| {milliseconds} ms | {name} | {beside(*medians)} | {beside(*tails)} |"


def double_tap_at_latency(server):
    yield "| Delay | Double tap: userlock | python-redis-lock |\n|---|---|---|"
    for milliseconds in DELAYS:
        with delayed(server, milliseconds) as url:
            measure = partial(hand_over, url=url, delay=milliseconds / 1000)
            samples = interleaved(["userlock", "python-redis-lock"], ROUNDS, measure)
            yield f"| {milliseconds} ms | {beside(*samples.values())} |"
