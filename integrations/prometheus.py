"""A listener that keeps Prometheus metrics. No label holds a user."""

import inspect
import json
import os
import struct
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.mmap_dict import MmapedDict

from userlock import Event, EventKind

from ._labels import BoundedLabels

__all__ = ["PrometheusListener"]

_BREAKER = "userlock_breaker_open"
_SWEEP_INTERVAL = 10.0
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 7.5, 15, 60, 120)
_ENDS_A_WAIT = (
    EventKind.OVERLAPPED,
    EventKind.ACQUIRED,
    EventKind.BUSY,
    EventKind.UNAVAILABLE,
    EventKind.FAILED_OPEN,
)


class PrometheusListener:
    """Give it to a `UserLock` as `on_event`, to keep the lock's metrics in `registry`.

    They are `userlock_events_total`, `userlock_conflicts_total`, `userlock_wait_seconds`,
    `userlock_hold_seconds` and `userlock_breaker_open`. Make one listener for each registry and
    share it between locks, since a second one raises Prometheus's `ValueError`.
    """

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        self._bounded = BoundedLabels()
        self._events = Counter(
            "userlock_events", "What happened to requests", ["kind", "label"], registry=registry
        )
        self._waits, self._holds = (
            Histogram(
                f"userlock_{name}_seconds", about, ["label"], registry=registry, buckets=_BUCKETS
            )
            for name, about in [("wait", "Time spent waiting"), ("hold", "Time spent holding")]
        )
        self._conflicts = Counter(
            "userlock_conflicts",
            "Requests that found their user held, by the holder's label",
            ["label", "blocked_by"],
            registry=registry,
        )
        self._swept = (0, 0.0)  # by which process, and when
        self._breakers = Gauge(
            _BREAKER,
            "1 while a server's circuit breaker is open",
            ["server"],
            registry=registry,
            multiprocess_mode="livemax",
        )

    def __call__(self, event: Event) -> None:
        label = self._bounded(event.label)
        self._events.labels(event.kind.value, label).inc()
        if event.blocked_by is not None:
            self._conflicts.labels(label, self._bounded(event.blocked_by)).inc()
        self._forget_dead_workers()
        if event.kind in _ENDS_A_WAIT:
            self._waits.labels(label).observe(event.waited)
        elif event.kind is EventKind.RELEASED:
            self._holds.labels(label).observe(event.held)
        elif event.kind in (EventKind.BREAKER_OPENED, EventKind.BREAKER_CLOSED):
            self._breakers.labels(event.label).set(event.kind is EventKind.BREAKER_OPENED)

    def _forget_dead_workers(self) -> None:
        """In multi-process mode, a worker that is killed would leave its breaker open for good."""
        if not (folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
            return
        pid, at = self._swept
        if pid == os.getpid() and time.monotonic() < at + _SWEEP_INTERVAL:
            return
        self._swept = (os.getpid(), time.monotonic())
        for file in Path(folder).glob("gauge_livemax_*.db"):
            # The name may hold no pid, and the file may be another user's, cut short or just gone.
            with suppress(ValueError, OverflowError, OSError, RuntimeError, struct.error):
                try:
                    os.kill(int(file.stem.rpartition("_")[2]), 0)
                except ProcessLookupError:
                    _close_breakers_in(file)


def _close_breakers_in(file: Path) -> None:
    """A dead worker's file may also have the application's own gauges, which must stay."""
    values: Any = MmapedDict
    entries = [entry[:2] for entry in values.read_all_values_from_file(file)]
    ours = {key: value for key, value in entries if json.loads(key)[0] == _BREAKER}
    if ours and len(ours) == len(entries):
        file.unlink()
    elif any(ours.values()):
        with closing(values(file)) as writer:
            # Since version 0.18, the library writes a time with each value.
            has_time = "timestamp" in inspect.signature(writer.write_value).parameters
            for key in ours:
                writer.write_value(key, 0.0, *[0.0] * has_time)
