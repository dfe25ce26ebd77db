"""A listener that shows each wait for a lock in the request's trace, and counts events."""

import time

from opentelemetry import metrics, trace

from userlock import Event, EventKind

from ._labels import BoundedLabels

__all__ = ["OpenTelemetryListener"]

_REFUSALS = (EventKind.BUSY, EventKind.UNAVAILABLE)


class OpenTelemetryListener:
    """Give it to a `UserLock` as `on_event`, to see each wait in the request's trace.

    It adds a span `userlock.wait` under the current one, and a span `userlock.lost` for a lost
    lease. The counter `userlock.events` counts every event, by its kind and its label. Both
    providers default to the global ones.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("userlock", tracer_provider=tracer_provider)
        meter = metrics.get_meter("userlock", meter_provider=meter_provider)
        self._events = meter.create_counter(
            "userlock.events", "{event}", "What happened to requests"
        )
        self._bounded = BoundedLabels()

    def __call__(self, event: Event) -> None:
        self._events.add(1, {"kind": event.kind.value, "label": self._bounded(event.label)})
        if event.kind in (
            EventKind.ACQUIRED,
            EventKind.FAILED_OPEN,
            EventKind.OVERLAPPED,
            *_REFUSALS,
        ):
            self._record("userlock.wait", event, event.waited)
        elif event.kind is EventKind.LOST:
            self._record("userlock.lost", event, event.held)

    def _record(self, name: str, event: Event, seconds: float) -> None:
        now = time.time_ns()
        attributes = {
            "userlock.outcome": event.kind.value,
            "userlock.user": str(event.user),
            "userlock.label": event.label,
        }
        if event.blocked_by is not None:
            attributes["userlock.blocked_by"] = event.blocked_by
        span = self._tracer.start_span(
            name, attributes=attributes, start_time=now - int(seconds * 1e9)
        )
        if event.kind in (*_REFUSALS, EventKind.LOST):
            span.set_attribute("error.type", type(event.cause).__name__)
            span.set_status(trace.StatusCode.ERROR, str(event.cause))
        span.end(now)
