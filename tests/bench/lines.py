"""How a measured process talks to the benchmark: in lines of JSON. It imports no lock."""

import json
import statistics
import sys
import time


def say(message):
    print(json.dumps(message), flush=True)


def hear():
    return json.loads(sys.stdin.readline())


def time_on_demand(call):
    """Each time that it is told some seconds, it calls for so long, and says the median time."""
    call()  # the first may wait for a new server's grace
    while seconds := hear():
        times, deadline = [], time.perf_counter() + seconds
        while (started := time.perf_counter()) < deadline:
            call()
            times.append(time.perf_counter() - started)
        say(statistics.median(times))
