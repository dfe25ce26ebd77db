"""Real processes, of threads and of greenlets, whose lock is broken, paused or forgotten."""

import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.support import KEY, SHORT_LEASE, until
from tests.support.fleets import SentinelFleet, cut_replication, mend_replication

POINTS = ["before the read", "before the write", "before the commit"]


def credit_at_once(tellers, lock, **settings):
    for teller in tellers:
        teller.tell({"lock": lock, "threads": 3, "settings": {"wait": 60, **settings}})
    return Counter(outcome for teller in tellers for outcome in teller.hear())


def stop(teller, lock, point, **settings):
    teller.tell({"lock": lock, "stop_at": point, "settings": settings})
    assert teller.hear() == "stopped"
    state = Path(f"/proc/{teller.process.pid}/stat")
    until(lambda: state.read_text().rpartition(")")[2].split()[0] == "T")


def resume(teller):
    teller.process.send_signal(signal.SIGCONT)
    return teller.hear()


@pytest.mark.only("sqlalchemy", "django", "peewee", "pymysql")
def test_the_books_are_right_whatever_the_lock_does(start_tellers, framework, db, own_server):
    first, second = tellers = start_tellers(framework, framework)
    url = own_server.url
    assert (credit_at_once(tellers, url), db.gold()) == ({"ok": 60}, 60)

    # Each process has a memory:// of its own, so that lock keeps nobody out.
    outcomes = credit_at_once(tellers, "memory://")
    assert db.gold() == 60 + outcomes["ok"] > 60

    # On SQLite, Django's atomic() sends BEGIN at once, and SQLAlchemy only before the first write.
    begins_at_once = db.name == "sqlite" and framework != "sqlalchemy"
    for point in POINTS:
        before = db.gold()
        stop(first, url, point, lease=SHORT_LEASE)
        second.tell({"lock": url})
        if point == "before the commit" and begins_at_once:
            # SQLite does not let a transaction that has read wait for another's write.
            outcomes = [second.hear(), resume(first)]
            assert outcomes == ["failed", "ok"]
        elif point == "before the commit":  # the rival waits for the row that the first has written
            until(lambda: str(second.process.pid).encode() in (own_server.client.get(KEY) or b""))
            outcomes = [resume(first), second.hear()]
        else:
            outcomes = [second.hear(), resume(first)]
            assert (outcomes[0], outcomes[1] == "ok") == ("ok", False)
        assert db.gold() == before + outcomes.count("ok") > before

    for forget in (own_server.client.flushall, own_server.restart):
        before = db.gold()
        stop(second, url, "before the write")
        forget()
        assert resume(second) == "ok"
        stop(second, url, "before the write")
        forget()
        first.tell({"lock": url})
        assert (first.hear(), resume(second) == "ok", db.gold()) == ("ok", False, before + 2)

    own_server.stop()
    before = db.gold()
    stop(first, url, "before the write", on_unavailable="fail_open")
    second.tell({"lock": url, "settings": {"on_unavailable": "fail_open"}})
    assert (second.hear(), resume(first) in ("refused", "failed")) == ("degraded", True)
    outcomes = credit_at_once(tellers, url, on_unavailable="fail_open")
    assert db.gold() == before + 1 + outcomes["degraded"]


def test_django_and_sqlalchemy_refuse_each_other_after_a_failover(start_tellers, db, tmp_path):
    tellers = start_tellers("sqlalchemy", "django")
    with SentinelFleet(tmp_path) as fleet:
        cut_replication(old := fleet.primary())
        stop(tellers[0], fleet.url, "before the write")
        fleet.fail_over()
        mend_replication(old)
        tellers[1].tell({"lock": fleet.url})
        outcomes = [tellers[1].hear(), resume(tellers[0])]

        stop(tellers[1], fleet.url, "before the write")
        fleet.primary().client.flushall()
        tellers[0].tell({"lock": fleet.url})
        outcomes += [tellers[0].hear(), resume(tellers[1])]
    # With a snapshot, the database may itself refuse the write before the commit is reached.
    expected = {"postgresql-rr": ["failed"] * 2, "sqlite": ["refused", "failed"]}
    assert outcomes[1::2] == expected.get(db.name, ["refused"] * 2)
    assert (outcomes[::2], db.gold()) == (["ok", "ok"], 2)
