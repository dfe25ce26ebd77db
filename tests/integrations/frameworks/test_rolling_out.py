"""Rules, guests and the conflicts metric in the adapters, and the settings for a browser's site."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import flask
import pytest
import werkzeug
from prometheus_client import CollectorRegistry

from tests.support import PATIENCE, USER, until
from tests.support.actors import Holder, visit
from tests.support.web import fetch
from userlock import LockUsageError, locking, read_only
from userlock.integrations.flask import FlaskUserLock, audit
from userlock.integrations.prometheus import PrometheusListener
from userlock.integrations.wsgi import UserLockMiddleware


def test_flask_rules_show_in_the_audit_and_apply(locks):
    app, rules = (
        flask.Flask(__name__, static_folder=None),
        {
            "GET *": read_only,
            "POST /export/*": locking(shared=True),
            "POST /exprot": read_only,
        },
    )
    FlaskUserLock(locks, user=lambda: USER, rules=rules).init_app(app)
    app.add_url_rule("/export/<int:year>", "export", lambda year: "ok", methods=["GET", "POST"])
    app.add_url_rule("/claim", "claim", locking()(lambda: "ok"))
    assert audit(app) == [
        ("GET /claim", "locked"),
        ("GET /export/<int:year>", "read-only"),
        ("POST /export/<int:year>", "scoped"),
        ("POST /exprot", "unmatched rule"),
    ]
    client = app.test_client()
    with Holder(locks):
        responses = [client.open("/export/1", method=m) for m in ("GET", "HEAD", "POST")]
        assert [r.status_code for r in [*responses, client.get("/claim")]] == [200, 200, 429, 429]


def test_flasks_audit_agrees_with_what_each_method_meets(locks):
    app = flask.Flask(__name__, static_folder=None)
    rules = dict.fromkeys(["HEAD /page", "GET /any", "HEAD /any"], read_only)
    FlaskUserLock(locks, user=lambda: USER, rules=rules).init_app(app)
    app.add_url_rule("/page", "page", lambda: "ok")
    app.url_map.add(werkzeug.routing.Rule("/any", endpoint="page"))
    assert audit(app) == [
        ("* /any", "locked"),
        ("GET /any", "read-only"),
        ("GET /page", "locked"),
        ("HEAD /page", "read-only"),
        ("HEAD /any", "shadowed rule"),
    ]
    requests = [("POST", "/any"), ("GET", "/any"), ("GET", "/page"), ("HEAD", "/page")]
    with Holder(locks):
        statuses = [app.test_client().open(to, method=m).status_code for m, to in requests]
    assert statuses == [429, 200, 429, 200]


@pytest.mark.parametrize("framework", ["flask", "wsgi"])
def test_a_guest_is_locked_by_its_cookie(locks, framework):
    if framework == "flask":
        app = flask.Flask(__name__)
        app.post("/")(lambda: "ok")
        user = lambda: flask.request.args.get("id") and USER  # noqa: E731
        FlaskUserLock(locks, user=user, guest_cookie="cart").init_app(app)
    else:
        user = lambda environ: USER if environ["QUERY_STRING"] else None  # noqa: E731
        app = UserLockMiddleware(werkzeug.Response("ok"), locks, user=user, guest_cookie="cart")

    def status(cookies, path="/"):
        client = werkzeug.Client(app, use_cookies=False)
        return client.post(path, headers={"Cookie": cookies}, buffered=True).status_code

    with Holder(locks, locks.guest("abc")):
        assert [status(each) for each in ('odd={"a": 1}; cart=abc', 'cart="abc"')] == [429] * 2
        assert [status(each) for each in ("cart=other", "cart=", "xcart=abc", "")] == [200] * 4
        assert status("cart=abc", "/?id=1") == 200
    with pytest.raises(LockUsageError, match="guest_cookie"):
        FlaskUserLock(locks, user=print, guest_cookie=True)


def test_conflicts_are_counted_by_the_holders_label(locks, server, connect):
    registry = CollectorRegistry()
    observing = connect(server.url, mode="observe", on_event=PrometheusListener(registry))
    visit(observing, label="buy")
    with Holder(locks, label="export"):
        visit(observing, label="buy")
    labels = {"label": "buy", "blocked_by": "export"}
    assert registry.get_sample_value("userlock_conflicts_total", labels) == 1


@pytest.mark.parametrize(
    ("has_gauge", "after"), [(False, "None None"), (True, "0.0 7.0")], ids=["alone", "with a gauge"]
)
def test_a_killed_workers_open_breaker_is_forgotten_and_nothing_else(tmp_path, has_gauge, after):
    script = """
import os, sys
from prometheus_client import CollectorRegistry, Gauge, multiprocess
from userlock import Event, EventKind
from userlock.integrations.prometheus import PrometheusListener

if sys.argv[1:] == ["breaker_opened", "True"]:
    Gauge("peak", "The application's own", multiprocess_mode="livemax").set(7)
PrometheusListener()(Event(EventKind(sys.argv[1]), label="redis"))
multiprocess.MultiProcessCollector(scraped := CollectorRegistry())
value = scraped.get_sample_value
print(value("userlock_breaker_open", {"server": "redis"}), value("peak"), flush=True)
os._exit(0)
"""
    settings = {"env": {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}, "text": True, "cwd": tmp_path}
    seen = [
        subprocess.check_output(
            [sys.executable, "-c", script, kind, str(has_gauge)], **settings
        ).strip()
        for kind in ("breaker_opened", "acquired")
    ]
    assert (seen[0].split()[0], seen[1]) == ("1.0", after)


def test_the_settings_for_a_browsers_site_on_sync_workers(gunicorn, server, connect):
    locks = connect(server.url, region="KR")
    port, client = gunicorn("browser_site:app", "--workers", 4), server.client

    def send(method, path, count, cart="a"):
        return [
            pool.submit(fetch, port, method, path, {"Cookie": f"cart={cart}"}) for _ in range(count)
        ]

    def statuses(requests):
        return sorted(each.result(PATIENCE)[0] for each in requests)

    def inside(gate):
        return int(client.get(f"inside {gate}") or 0)

    with ThreadPoolExecutor(12) as pool:
        # A page's GETs run side by side, and all succeed.
        page = send("GET", "/page?slow", 8)
        until(lambda: inside("page") == 4)
        client.rpush("page", *range(8))
        assert statuses(page) == [200] * 8

        # Of a flood, one request runs and one waits, as with a double click. The rest are refused.
        flood = send("POST", "/buy?slow", 10)
        until(lambda: sum(each.done() for each in flood) == 8 and inside("buy"))
        waiters = locks.inspect(locks.guest("a")).waiters
        assert (inside("buy"), len(waiters)) == (1, 1)

        # A bystander is served while the flood's first request is still running.
        assert (statuses(send("POST", "/other", 1, cart="b")), inside("buy")) == ([200], 1)
        client.rpush("buy", 1, 2)
        assert statuses(flood) == [200] * 2 + [429] * 8
