"""The clock of every lease, wait and timer."""

import time
from functools import partial

now = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
"""Seconds of real time.

Tools such as freezegun replace `time.monotonic` wherever it was imported. Redis's clock runs on
while a test has frozen time, so ours must too.
"""

wall_time = partial(time.clock_gettime, time.CLOCK_REALTIME)
"""Seconds since 1970, for spans of days. Unlike `now`, it counts a machine's suspension."""
