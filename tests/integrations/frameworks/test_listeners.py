"""Prometheus and OpenTelemetry, on their own libraries."""

import json
import re

import pytest
import yaml
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest

from tests.support import until
from tests.support.actors import visit
from tests.support.web import EXAMPLES
from userlock import Decision, Event, EventKind, LockTimeout
from userlock.integrations.opentelemetry import OpenTelemetryListener
from userlock.integrations.prometheus import PrometheusListener
from userlock.testing import held_by_other, lose

PLAYER = ("KR", "player-7")


def test_prometheus(own_server, connect):
    registry = CollectorRegistry()
    locks, value = (
        connect(own_server.url, on_event=PrometheusListener(registry)),
        registry.get_sample_value,
    )
    visit(locks, PLAYER, label="buy")
    with held_by_other(locks, PLAYER), pytest.raises(LockTimeout):
        visit(locks, PLAYER, label="buy", wait=0.05)
    assert value("userlock_events_total", {"kind": "busy", "label": "buy"}) == 1
    assert value("userlock_wait_seconds_count", {"label": "buy"}) == 2
    assert value("userlock_wait_seconds_sum", {"label": "buy"}) >= 0.05
    assert value("userlock_hold_seconds_count", {"label": "buy"}) == 1

    own_server.stop()
    for _ in range(5):
        visit(locks, PLAYER, on_unavailable=Decision.FAIL_OPEN, label="\ud800")
    breaker = ("userlock_breaker_open", {"server": f"Redis at {own_server.endpoint} (db 0)"})
    assert value(*breaker) == 1
    own_server.start()
    until(lambda: value(*breaker) == 0)
    assert b"player-7" not in generate_latest(registry)


def test_labels_cannot_grow_without_end(connect):
    registry = CollectorRegistry()
    locks = connect("memory://", on_event=PrometheusListener(registry))
    for number in range(600):
        visit(locks, label=f"buy {number}")
    assert registry.get_sample_value("userlock_hold_seconds_count", {"label": "other"}) == 100


def test_both_listeners_count_every_kind_of_event():
    registry, reader = CollectorRegistry(), InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    for listener in (PrometheusListener(registry), OpenTelemetryListener(meter_provider=meters)):
        for kind in [*EventKind] * 2:
            listener(Event(kind, label="buy"))
    for kind in EventKind:
        assert (
            registry.get_sample_value("userlock_events_total", {"kind": kind, "label": "buy"}) == 2
        )
    (counter,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    counts = {each.attributes["kind"]: each.value for each in counter.data.data_points}
    assert (counter.name, counts) == ("userlock.events", dict.fromkeys(EventKind, 2))


def test_the_alerts_and_the_dashboard_ask_for_metrics_that_exist():
    registry = CollectorRegistry()
    listener = PrometheusListener(registry)
    for kind in EventKind:
        listener(Event(kind, label="buy", blocked_by="sell"))
    labels_of = {each.name: {*each.labels} for m in registry.collect() for each in m.samples}

    (group,) = yaml.safe_load((EXAMPLES / "monitoring/alerts.yml").read_text())["groups"]
    panels = json.loads((EXAMPLES / "monitoring/dashboard.json").read_text())["panels"]
    queries = [*group["rules"], *[target for panel in panels for target in panel["targets"]]]
    kinds = set()
    for query in [each["expr"] for each in queries]:
        (name,) = {*re.findall(r"userlock_\w+", query)}
        grouped = ", ".join(re.findall(r"by \((.*?)\)", query))
        assert {*re.findall(r"\w+", grouped), *re.findall(r'(\w+)=~?"', query)} <= labels_of[name]
        kinds |= {k for each in re.findall(r'kind=~?"(.*?)"', query) for k in each.split("|")}
    assert kinds == {*EventKind} - {"released", "breaker_opened", "breaker_closed"}


def test_opentelemetry(connect):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    locks = connect("memory://", on_event=OpenTelemetryListener(provider))
    with provider.get_tracer("shop").start_as_current_span("request") as request:
        with held_by_other(connect("memory://"), PLAYER), pytest.raises(LockTimeout) as caught:
            visit(locks, PLAYER, label="buy", wait=0.05)
        with locks.hold(PLAYER):
            lose(locks, PLAYER)
    refused, granted, lost, _ = exporter.get_finished_spans()
    assert [span.name for span in (refused, granted, lost)] == ["userlock.wait"] * 2 + [
        "userlock.lost"
    ]
    assert {span.parent.span_id for span in (refused, granted)} == {request.context.span_id}
    assert (refused.end_time - refused.start_time) / 1e9 == pytest.approx(caught.value.waited)
    assert (refused.status.is_ok, granted.status.is_ok) == (False, True)
    assert dict(refused.attributes) == {
        "userlock.outcome": "busy",
        "userlock.user": "KR:player-7",
        "userlock.label": "buy",
        "userlock.blocked_by": "held_by_other",
        "error.type": "LockTimeout",
    }
