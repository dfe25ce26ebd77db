import pytest

from tests.support import (
    as_another_process,
)
from tests.support.takeovers import ENDLESS
from userlock._acquisition import reclaimer


@pytest.fixture
def kinds():
    return []


@pytest.fixture
def locks(own_server, connect, kinds):
    return connect(own_server.url, grace=ENDLESS, lease=60, on_event=lambda e: kinds.append(e.kind))


@pytest.fixture
def watch(monkeypatch):
    """Holders notice no new primary until this is called."""
    usual = reclaimer.WATCH_INTERVAL
    monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", 600)
    return lambda: monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", usual)


@pytest.fixture(autouse=True)
def watch_often(monkeypatch):
    monkeypatch.setattr(reclaimer, "WATCH_INTERVAL", 0.02)
    monkeypatch.setattr("userlock._runtime.worker.LONGEST_SLEEP", 0.02)


@pytest.fixture
def graceless(own_server, connect):
    """As a process of 0.2 is."""
    return as_another_process(connect(own_server.url, grace=0, wait=0))
