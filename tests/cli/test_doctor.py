"""`doctor`."""

import json

import pytest

from tests.support.checks import RIGHTS, url_with_rights
from tests.support.fleets import Fleet
from userlock._cli import doctor


@pytest.fixture(autouse=True)
def on_a_busy_machine(monkeypatch):
    monkeypatch.setattr(doctor, "SLOW_ROUND_TRIP", 60)


def troubles(userlock, url, *more):
    result = userlock("doctor", "--url", url, "--json", *more)
    report = json.loads(result.out)
    found = [each for each in report["checks"] if each["level"] != "ok"]
    assert all(each["fix"] for each in found)
    assert report["ok"] == (result.status == 0)
    return result.status, {each["check"]: each["level"] for each in found}


def test_a_healthy_server_with_the_documented_rights(userlock, own_server):
    result = userlock("doctor", "--url", url_with_rights(own_server, RIGHTS))
    rows = [line.split()[:2] for line in result.out.splitlines()[1:]]
    checks = ("latency", "grace", "version", "eviction", "hold", "wake-up")
    assert rows == [["ok", each] for each in checks]
    assert (result.status, own_server.client.acl_log()) == (0, [])


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
def test_eviction_is_a_danger_once_memory_is_capped(userlock, own_server, policy):
    own_server.client.config_set("maxmemory-policy", policy)
    assert troubles(userlock, own_server.url) == (0, {"eviction": "warning"})
    own_server.client.config_set("maxmemory", "1gb")
    assert troubles(userlock, own_server.url) == (1, {"eviction": "danger"})


@pytest.mark.parametrize(
    ("denied", "expected"),
    [
        ("resetchannels", (0, {"wake-up": "warning"})),
        ("-publish", (0, {"wake-up": "warning"})),
        ("-info", (0, {"ACL": "warning", "grace": "warning"})),
        ("-scan", (0, {"ACL": "warning"})),
        ("-evalsha", (1, {"hold": "danger"})),
        ("-zadd", (1, {"hold": "danger"})),
        ("-pexpireat", (1, {"hold": "danger"})),
        ("-del", (1, {"hold": "danger"})),
    ],
)
def test_missing_rights(userlock, own_server, denied, expected):
    assert troubles(userlock, url_with_rights(own_server, f"{RIGHTS} {denied}")) == expected


def test_a_full_server_that_the_others_outvote(userlock, tmp_path):
    with Fleet(tmp_path, 3) as fleet:
        fleet.servers[0].client.config_set("maxmemory", 1)
        assert troubles(userlock, fleet.url) == (1, {"memory": "danger"})


def test_a_grace_that_is_running_or_turned_off(userlock, own_server):
    own_server.restart()
    assert troubles(userlock, own_server.url, "--grace", 0) == (0, {"grace": "warning"})
    result = userlock("doctor", "--url", own_server.url, "--grace", 0.5)
    assert (result.status, "grants no lock for another" in result.out) == (0, True)


def test_missing_replicas(userlock, server):
    assert troubles(userlock, server.url, "--replicas", 1) == (1, {"hold": "danger"})


def test_an_old_or_slow_server(userlock, server, monkeypatch):
    monkeypatch.setattr(doctor, "SLOW_ROUND_TRIP", 0)
    monkeypatch.setattr(doctor, "OLDEST_VERSION", (99, 0))
    assert troubles(userlock, server.url) == (1, {"latency": "warning", "version": "danger"})


def test_a_server_that_refuses_time_gets_no_advice_about_acls(userlock, start_server):
    result = userlock("doctor", "--url", start_server("--rename-command", "TIME", "").url)
    assert result.status == 1
    assert "refuses TIME in scripts" in result.out
    assert "ACL" not in result.out


def test_a_proxy_that_hangs_up_on_what_it_does_not_know(userlock, proxy):
    proxy.hangs_up_on = [b"\r\n%b\r\n" % each for each in (b"INFO", b"TIME", b"SCAN", b"SUBSCRIBE")]
    warnings = dict.fromkeys(["grace", "proxy", "wake-up"], "warning")
    assert troubles(userlock, proxy.url) == (0, warnings)
    assert "proxy without SCAN" in userlock("list", "--url", proxy.url).err
