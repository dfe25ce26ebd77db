"""Only ENFORCE refuses a conflicting commit, and a key commits once in every mode."""

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from tests.support.actors import Task
from tests.support.banks import Wallet
from userlock import LockLost
from userlock.adapter import Rule, Turn

pytestmark = pytest.mark.parametrize("mode", ["observe", "off"])


def test_a_conflicting_commit_succeeds_and_is_counted(open_bank, rival, events, mode):
    bank = open_bank(mode=mode, on_event=events.append)
    with bank.locks.hold(1024, label="buy") as lease:
        stale = bank.gold()
        rival()
        bank.set_gold(stale + 1)
        bank.credit()
    conflicts = [(e.label, e.user.id) for e in events if e.kind == "conflicted"]
    assert (conflicts, bank.gold(), lease.lost) == ([("buy", "1024")], 2, False)


@pytest.mark.only("postgresql-rr", "mysql-rr")
def test_also_from_an_older_snapshot(open_bank, rival, events, mode):
    bank = open_bank(mode=mode, on_event=events.append)
    with bank.locks.hold(1024):
        bank.credit(reached=lambda point: point == "before the write" and rival(wallet=2048))
    assert (bank.gold(), [e.kind for e in events].count("conflicted")) == (1, 1)


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
def test_its_commit_still_refuses_an_enforcing_rival(open_bank, mode):
    modes = {"strict": "enforce", "loose": mode}
    bank = open_bank(mode=lambda user, label: modes[label])

    def loose():
        with bank.locks.hold(1024, label="loose"):
            bank.credit()
        bank.leave_thread()

    with bank.locks.hold(1024, label="strict"), pytest.raises(LockLost):
        bank.gold()
        Task(loose).result()
        bank.credit()


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
def test_a_key_commits_once_and_is_replayed(open_bank, mode):
    bank, runs = open_bank(mode=mode), []

    @bank.locks.guard(user=lambda key: 1024, once="key")
    def buy(key):
        runs.append(key)
        if len(runs) == 1:
            Task(lambda: [buy(key), bank.leave_thread()]).result()
        bank.credit()
        return "bought"

    with pytest.raises(LockLost):
        buy("k")
    assert (buy("k"), len(runs), bank.gold()) == ("bought", 2, 1)


@pytest.mark.only("sqlite", "sqlalchemy")
def test_what_a_mode_hook_has_read_is_stale_like_any_earlier_read(open_bank, rival, mode):
    read = []

    def hook(user, label):
        read.append(session.get(Wallet, 1024))
        rival()
        return mode

    bank = open_bank(mode=hook)
    with Session(bank.engine) as session, Turn() as turn:
        turn.take(bank.locks, Rule("buy"), lambda: 1024)
        expected = 0 if mode == "off" else 100  # that mode leaves the session alone
        assert (len(read), session.get(Wallet, 1024).gold) == (1, expected)


def credit_under_autocommit(bank):
    with bank.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
        for _ in range(2):
            connection.execute(text("UPDATE wallets SET gold = gold + 1 WHERE id = 1024"))


@pytest.mark.only("postgresql", "mysql-rr", "sqlite", "sqlalchemy")
def test_a_write_under_autocommit_runs_and_changes_the_version(
    open_bank, rival, db, events, caplog, mode
):
    bank = open_bank(mode=mode, on_event=events.append)
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        rivals_version = db.sql("SELECT version FROM userlock_versions")
        credit_under_autocommit(bank)
    assert db.sql("SELECT version FROM userlock_versions") != rivals_version
    assert (db.gold(), [e.kind for e in events].count("conflicted")) == (102, 1)
    assert "enforcing would fail" in caplog.text


@pytest.mark.only("postgresql", "mysql-rr", "sqlite", "sqlalchemy")
def test_a_key_commits_once_under_autocommit(open_bank, db, mode):
    bank, runs = open_bank(mode=mode), []

    @bank.locks.guard(user=lambda key: 1024, once="key")
    def buy(key):
        runs.append(key)
        if len(runs) == 1:
            Task(buy, key).result()
        credit_under_autocommit(bank)
        return "bought"

    with pytest.raises(LockLost):
        buy("k")
    assert (buy("k"), len(runs), db.gold()) == ("bought", 2, 2)
