"""What a check must not break, and failures that must never become an unchecked commit."""

import threading

import peewee
import pytest

from tests.support import PATIENCE, until
from tests.support.actors import Task
from tests.support.databases import PgBouncer, find_program
from userlock import LockLost, LockUsageError
from userlock._sql import versions


def in_thread(bank, function, *arguments):
    def run():
        try:
            return function(*arguments)
        finally:
            bank.leave_thread()

    return Task(run)


@pytest.mark.only("postgresql", "mysql-rc", "mysql-rr")
def test_a_handlers_own_for_update_still_sells_one_seat(bank, db):
    db.sql("CREATE TABLE scratch (buyer INTEGER)")
    together = threading.Barrier(4)

    def buy(user):
        with bank.locks.hold(user), bank.transaction() as t:
            t.sql("SELECT 1")  # the block's read is over, and no snapshot is fixed yet
            together.wait(PATIENCE)
            t.load(1024, for_update=True)
            if t.sql("SELECT count(*) FROM scratch") == [(0,)]:
                t.sql(f"INSERT INTO scratch VALUES ({user})")

    for task in [in_thread(bank, buy, user) for user in range(4)]:
        task.result()
    assert db.sql("SELECT count(*) FROM scratch") == [(1,)]


@pytest.mark.only("postgresql", "mysql-rr", "sqlalchemy", "django", "dbapi")
def test_a_handler_can_still_set_its_transaction(bank, db):
    with bank.locks.hold(1024), bank.transaction() as t:
        t.sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        t.sql("UPDATE wallets SET gold = 1 WHERE id = 1024")
        if db.name == "postgresql":
            assert t.sql("SHOW transaction_isolation") == [("serializable",)]
    assert bank.gold() == 1


def test_different_users_write_side_by_side(bank):
    """New users on MySQL, and any on SQLite, failed each other under simpler schemes."""

    def work(first):
        for user in range(first, first + 25):
            with bank.locks.hold(user), bank.transaction() as t:
                t.sql(f"INSERT INTO wallets VALUES ({user}, 1)")

    for task in [in_thread(bank, work, first) for first in (0, 25, 50, 75)]:
        task.result()
    with bank.transaction() as t:
        assert t.sql("SELECT count(*) FROM wallets WHERE gold = 1") == [(100,)]


def test_after_a_refusal_the_connection_is_clean(bank, rival, db):
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        with pytest.raises(LockLost):
            bank.credit()
    rival()  # would hang on the row's lock
    bank.credit(2048)  # would commit the refused write along with its own
    assert db.sql("SELECT gold FROM wallets ORDER BY id") == [(200,), (1,)]


DEFERRED = "CREATE TABLE scratch (wallet BIGINT REFERENCES wallets DEFERRABLE INITIALLY DEFERRED)"


@pytest.mark.only("postgresql")
def test_a_deferred_constraint_fails_as_before_and_refuses_nothing(bank, db):
    db.sql(DEFERRED)
    with bank.locks.hold(1024):
        with pytest.raises(bank.errors.IntegrityError), bank.transaction() as t:
            t.sql("INSERT INTO scratch VALUES (7)")
        bank.credit()


@pytest.mark.only("postgresql", "mysql-rc")
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_commit_that_fails_after_its_check_is_not_the_blocks_own(
    bank, rival, monkeypatch, has_rival
):
    note_commit, drivers = versions.Versions.note_commit, []
    write = versions.write
    with bank.locks.hold(1024):
        bank.credit()
        with monkeypatch.context() as patch:
            patch.setattr(versions, "write", lambda d, b: drivers.append(d) or write(d, b))
            patch.setattr(
                versions.Versions,
                "note_commit",
                lambda *about: note_commit(*about) or drivers[0].roll_back(),
            )
            bank.credit()
        assert bank.gold() == 1
        if has_rival:
            rival()
            with pytest.raises(LockLost):
                bank.credit()
        else:
            bank.credit()


@pytest.mark.only("postgresql")
def test_deferred_foreign_keys_do_not_deadlock_two_resources(bank, db):
    db.sql(DEFERRED)
    has_row = threading.Event()

    def is_blocked():
        return db.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'")[0][0]

    def keep_the_wallet():
        with bank.locks.hold(1024, resources={"gold"}), bank.transaction() as t:
            t.load(1024, for_update=True)
            has_row.set()
            until(is_blocked)

    first = in_thread(bank, keep_the_wallet)
    assert has_row.wait(PATIENCE)
    with bank.locks.hold(1024, resources={"mail"}), bank.transaction() as t:
        t.sql("INSERT INTO scratch VALUES (1024)")
    first.result()
    assert db.sql("SELECT * FROM scratch") == [(1024,)]


@pytest.mark.parametrize("statement", ["COMMIT", "CREATE TABLE scratch (a INTEGER)"])
def test_a_statement_that_commits_is_checked_first(bank, rival, statement):
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        with pytest.raises(LockLost), bank.transaction() as t:
            t.sql("UPDATE wallets SET gold = 1 WHERE id = 1024")
            t.sql(statement)
    assert bank.gold() == 100


@pytest.mark.only("postgresql")
def test_a_write_inside_a_with_clause_is_checked(bank, rival):
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        with pytest.raises(LockLost), bank.transaction() as t:
            t.sql("WITH w AS (UPDATE wallets SET gold = 1 RETURNING id) SELECT * FROM w")
    assert bank.gold() == 100


@pytest.mark.parametrize("dropped", ["before the read", "before the commit"])
def test_missing_tables_name_the_fix(bank, db, framework, dropped):
    fix = "manage.py migrate" if framework == "django" else "create_tables"
    with bank.locks.hold(1024):
        if dropped == "before the commit":
            bank.gold()
        db.sql("DROP TABLE userlock_versions")
        for _ in range(2):
            with pytest.raises(LockUsageError, match=fix):
                bank.credit()
    assert bank.gold() == 0


@pytest.mark.only("postgresql", "mysql-rr")
@pytest.mark.parametrize("when", ["before the check", "after the check"])
def test_a_database_that_goes_away_in_mid_commit(bank, db, request, monkeypatch, when):
    server, write = request.getfixturevalue(db.name.partition("-")[0]), versions.write

    def crash_around(*arguments):
        rows = write(*arguments) if when == "after the check" else None
        server.stop()
        return rows or write(*arguments)

    monkeypatch.setattr(versions, "write", crash_around)
    expected = bank.errors.OperationalError
    if bank.errors is peewee and peewee.__version__ == "3.17.0" and when == "after the check":
        expected = peewee.InterfaceError  # of its own rollback, which hides the commit's error
    try:
        with bank.locks.hold(1024), pytest.raises(expected):
            bank.credit()
    finally:
        server.stop()
        server.start()
        db.admin.dispose()
    monkeypatch.undo()
    bank.leave_thread()
    with bank.locks.hold(1024):
        bank.credit()
    assert bank.gold() == 1


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
def test_an_interrupt_during_the_check_commits_nothing(bank, monkeypatch):
    write = versions.write

    def interrupted(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with bank.locks.hold(1024), monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(versions, "write", interrupted)
        bank.credit()
    bank.credit(2048)
    assert (bank.gold(), bank.gold(2048)) == (0, 1)


@pytest.mark.only("postgresql")
@pytest.mark.skipif(not find_program("pgbouncer"), reason="pgbouncer is not installed")
def test_pgbouncer_in_transaction_mode(open_bank, postgresql, rival):
    with PgBouncer(postgresql) as bouncer:
        bank = open_bank(url=bouncer.url, wait=60)
        credit = bank.locks.guard(bank.credit, user="number")
        work = lambda number: [credit(number) for _ in range(10)]  # noqa: E731
        for task in [in_thread(bank, work, number) for number in (1024, 2048) * 4]:
            task.result()
        with bank.locks.hold(1024):
            assert (bank.gold(), bank.gold(2048)) == (40, 40)
            rival()
            with pytest.raises(LockLost):
                bank.credit()
        bank.leave_thread()
