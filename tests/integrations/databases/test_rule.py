"""Which commits are refused, on every database and library."""

import time
from contextlib import nullcontext

import pytest

from tests.support import until
from tests.support.actors import Task
from tests.support.plain_banks import IS_HERE
from userlock import LockLost, LockUsageError
from userlock._sql import versions
from userlock.testing import lose, outage, rival_commit


def refused_if(condition):
    return pytest.raises(LockLost, match="refused") if condition else nullcontext()


def test_a_commit_after_a_rivals_is_refused_and_so_is_every_later_write(
    bank, rival, events, caplog
):
    committed = []
    with bank.locks.hold(1024, label="buy") as lease:
        stale = bank.gold()
        rival()
        with pytest.raises(LockLost, match="refused") as caught, bank.transaction() as t:
            t.on_commit(lambda: committed.append(True))
            t.sql(f"UPDATE wallets SET gold = {stale + 1} WHERE id = 1024")
        assert (lease.lost, lease.locked, caught.value.label) == (True, False, "buy")
        assert bank.gold() == 100  # reads go on
        for go_on in (
            lambda: bank.set_gold(7, 2048),
            lambda: bank.locks.require(1024),
            bank.locks.hold(1024).__enter__,
        ):
            with pytest.raises(LockLost):
                go_on()
    assert [event.kind for event in events] == [
        "acquired",
        "lost",
        *["commit_refused"] * 2,
        "released",
    ]
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    with bank.locks.hold(1024):
        bank.credit()
    assert (bank.gold(), bank.gold(2048), committed) == (101, 0, [])


@pytest.mark.parametrize("is_new_user", [True, False])
def test_a_rival_inside_the_transaction_is_noticed(bank, rival, db, is_new_user):
    if not is_new_user:
        rival(wallet=2048)
    # There, the database itself refuses a write from an older snapshot, and that error stays its.
    is_own = db.name == "sqlite" and bank.begins_at_once
    with bank.locks.hold(1024), pytest.raises(bank.errors.OperationalError if is_own else LockLost):
        bank.credit(reached=lambda point: point == "before the write" and rival(wallet=2048))
    assert bank.gold() == 0


def test_a_blocks_own_commits_never_count_against_it(bank):
    with bank.locks.hold(1024):
        bank.credit()
        with bank.locks.hold(1024, resources={"mail"}):
            bank.credit()
        with bank.locks.hold(2048):
            bank.credit()
        bank.credit()
    assert bank.gold() == 4


def test_a_rival_after_an_own_commit_is_noticed(bank, rival):
    with bank.locks.hold(1024):
        bank.credit()
        rival()
        with pytest.raises(LockLost):
            bank.credit()


def test_a_rival_before_the_blocks_first_statement_is_none(bank, rival):
    with bank.locks.hold(1024):
        rival()
        bank.credit()
    assert bank.gold() == 101


MAIL, BAG, BOTH = {"resources": {"mail"}}, {"resources": {"bag"}}, {"resources": {"mail", "bag"}}


@pytest.mark.parametrize("is_new_user", [True, False])
def test_only_conflicting_scopes_refuse(bank, rival, db, is_new_user):
    for mine, theirs, conflicts in [
        (MAIL, BAG, False),
        (MAIL, MAIL, True),
        (MAIL, BOTH, True),
        (BOTH, BAG, True),
        (MAIL, {}, True),
        ({}, MAIL, True),
        ({"shared": True}, {"shared": True}, True),
        (MAIL, {"resources": {"MAIL"}}, False),
    ]:
        db.sql("DELETE FROM userlock_versions")
        if not is_new_user:
            rival()
        with bank.locks.hold(1024, **mine):
            bank.gold()
            rival(**theirs)
            with refused_if(conflicts):
                bank.credit()


def test_a_whole_user_rival_is_not_hidden_by_a_later_commit_for_another_resource(bank, rival):
    with bank.locks.hold(1024, **MAIL):
        bank.gold()
        rival()
        rival(**BAG)
        with pytest.raises(LockLost):
            bank.credit()


@pytest.mark.parametrize(
    ("theirs", "conflicts"),
    [(("kr", "a"), False), (("KR", "A"), False), (("KR", "a "), False), (("KR", "a"), True)],
)
def test_keys_compare_exactly(bank, rival, theirs, conflicts):
    with bank.locks.hold("a"):
        bank.gold()
        rival(theirs)
        with refused_if(conflicts):
            bank.credit()


def test_any_text_can_be_a_user_or_a_resource(bank):
    awkward = "'%s?\x00😀\\" * 30
    with bank.locks.hold(awkward, resources={awkward}):
        bank.credit()
    assert bank.gold() == 1


def test_each_of_several_users_is_checked(bank, rival):
    with bank.locks.hold_all(1024, 2048) as (giver, taker):
        bank.gold()
        rival(2048, wallet=2048)
        with pytest.raises(LockLost, match="2048"):
            bank.credit()
        assert (giver.lost, taker.lost) == (False, True)


@pytest.mark.parametrize("has_rival", [False, True])
@pytest.mark.parametrize("fault", ["forgotten", "past max_hold", "failed open"])
def test_without_the_lock_only_a_rival_refuses(bank, rival, fault, has_rival):
    options = {"on_unavailable": "fail_open", "max_hold": 0.02 if fault == "past max_hold" else 60}
    with outage(bank.locks) if fault == "failed open" else nullcontext():
        with bank.locks.hold(1024, **options) as lease:
            bank.gold()
            if fault == "forgotten":
                lose(bank.locks, 1024)
            until(lambda: not lease.locked)
            if has_rival:
                rival(wallet=2048)
            with bank.locks.hold(1024), refused_if(has_rival):
                assert bank.locks.require(1024).user
                bank.credit()
            with pytest.raises(LockLost) if lease.lost else nullcontext():
                lease.check()
    assert bank.gold() == (0 if has_rival else 1)


@pytest.mark.only("postgresql", "mysql-rc", "mysql-rr")
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_transaction_that_writes_after_its_block_is_checked(bank, rival, events, has_rival):
    with refused_if(has_rival), bank.transaction() as t:
        with bank.locks.hold(1024) as lease:
            wallet = t.load(1024)
            wallet.gold += 1
        if has_rival:
            rival()
        t.save(wallet)
    assert (bank.gold(), lease.lost) == (100 if has_rival else 1, has_rival)
    until(lambda: ("lost" in [event.kind for event in events]) == has_rival)


@pytest.mark.only("postgresql-rr", "mysql-rr")
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_transaction_from_before_the_block_is_checked_against_its_snapshot(
    bank, rival, has_rival
):
    with refused_if(has_rival), bank.transaction() as t:
        t.sql("INSERT INTO wallets VALUES (7, 0)")  # or the transaction would be restarted
        t.load(2048)
        if has_rival:
            rival(wallet=2048)
        with bank.locks.hold(1024):
            t.sql("UPDATE wallets SET gold = 1 WHERE id = 1024")


def test_two_blocks_of_one_transaction_do_not_refuse_each_other(bank):
    with bank.transaction() as t:
        for options in (MAIL, {}, BAG):
            with bank.locks.hold(1024, **options):
                t.sql("UPDATE wallets SET gold = gold + 1 WHERE id = 1024")
    assert bank.gold() == 3


def test_savepoints(bank, rival):
    with bank.locks.hold(1024):
        with bank.transaction() as t:
            t.sql("UPDATE wallets SET gold = 1 WHERE id = 1024")
            with pytest.raises(bank.errors.IntegrityError), t.savepoint():
                t.sql("INSERT INTO wallets VALUES (1024, 0)")
        rival(wallet=2048)
        with pytest.raises(LockLost), bank.transaction() as t:
            t.sql("UPDATE wallets SET gold = 2 WHERE id = 1024")
            with t.savepoint():
                t.sql("UPDATE wallets SET gold = 3 WHERE id = 1024")
    assert bank.gold() == 1


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_savepoint_that_comes_before_any_write(bank, rival, has_rival):
    """With sqlite3's defaults, releasing it commits."""
    with bank.locks.hold(1024):
        bank.gold()
        if has_rival:
            rival()
        with refused_if(has_rival), bank.transaction() as t, t.savepoint():
            t.sql("UPDATE wallets SET gold = 1 WHERE id = 1024")
    assert bank.gold() == (100 if has_rival else 1)


def test_unchecked_records_a_refund_after_a_refusal(bank, rival, statements):
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        with pytest.raises(LockLost):
            bank.credit()
        statements.clear()
        with bank.locks.unchecked():
            bank.credit(2048)
        assert statements == []
        with pytest.raises(LockLost), bank.transaction() as t:
            if hasattr(bank, "driver"):  # which begins a transaction with its first statement
                t.sql("SELECT 1")
            with bank.locks.unchecked():
                t.sql("UPDATE wallets SET gold = 7 WHERE id = 2048")  # it began outside
    assert bank.gold(2048) == 1


def test_what_is_not_checked(bank, statements):
    def spawned():
        bank.credit()
        bank.leave_thread()

    bank.credit()
    with bank.locks.hold(None):
        bank.credit()
    with bank.locks.hold(1024):
        Task(spawned).result()
    assert (bank.gold(), statements) == (3, [])


@pytest.mark.only("sqlalchemy", "django", "psycopg", "psycopg2", "sqlite3")
def test_the_cost_in_statements(bank, statements, db):
    if "mysql" in db.name and bank.begins_at_once and IS_HERE["MySQLdb"]:
        pytest.skip("Django uses mysqlclient, which has to be asked whether it is idle")
    with bank.locks.hold_all(*range(5), resources={"mail", "bag", "quests"}):
        bank.gold()
        bank.gold()
        assert (statements, db.sql("SELECT * FROM userlock_versions")) == (["SELECT"], [])
        bank.credit()
        bank.credit()
    assert (statements.count("INSERT"), len(statements)) == (2, 5)


def test_a_guarded_generator_is_checked_while_it_runs(bank, rival):
    @bank.locks.guard(user=lambda: 1024)
    def stream():
        yield bank.gold()
        yield bank.credit()

    items = stream()
    next(items)
    rival()
    bank.credit(2048)  # the caller's own work between items
    with pytest.raises(LockLost):
        next(items)
    assert (bank.gold(), bank.gold(2048)) == (100, 1)


def test_a_test_can_stage_a_rivals_commit(bank, connect):
    credit = bank.locks.guard(bank.credit, user="number")
    with rival_commit(bank.locks, 1024):
        credit(2048)
        with pytest.raises(LockLost, match="refused"):
            credit(1024)
    with bank.locks.hold(1024), rival_commit(bank.locks, 1024), pytest.raises(LockLost):
        bank.credit()
    credit(1024)
    assert (bank.gold(), bank.gold(2048)) == (1, 1)
    with (
        pytest.raises(LockUsageError, match="database="),
        rival_commit(connect("memory://"), ("KR", 1)),
    ):
        pass


def test_pruning_deletes_only_what_is_old(bank, rival, db, monkeypatch):
    monkeypatch.setattr("userlock._sql.pruning.BATCH", 2)
    for user in range(5):
        rival(user)
    db.sql("UPDATE userlock_versions SET written_at = written_at - 7 * 86400 - 60")
    rival(5)
    db.sql("UPDATE userlock_versions SET written_at = written_at - 7 * 86400 + 60")
    for name, seconds in (("a", -1), ("b", 60)):
        values = f"'{name * 64}', 1, '', NULL, {int(time.time()) + seconds}"
        db.sql(f"INSERT INTO userlock_receipts VALUES ({values})")
    assert (bank.prune(), bank.prune()) == (6, 0)
    assert db.sql("SELECT id FROM userlock_versions") == [(versions.row_id("GlobalUserLock:KR:5"),)]
    assert db.sql("SELECT id FROM userlock_receipts") == [("b" * 64,)]


@pytest.mark.parametrize("scope", [{}, MAIL], ids=["whole", "mail"])
@pytest.mark.parametrize("case", ["young", "old", "rival"])
def test_a_row_that_is_pruned_during_a_block(bank, rival, db, monkeypatch, scope, case):
    rival(**scope)
    with bank.locks.hold(1024, **scope):
        bank.gold()
        db.sql("DELETE FROM userlock_versions")
        if case == "rival":
            rival(**scope)
        elif case == "old":
            monkeypatch.setattr(versions, "wall_time", lambda: time.time() + 86401)
        with refused_if(case != "young"):
            bank.credit()
