"""A write is checked however it is spelt, and a read is left alone."""

from contextlib import nullcontext, suppress

import pytest

from tests.support import until
from tests.support.actors import Task
from userlock import AnswerLost, LockLost
from userlock.testing import lose

EACH = pytest.mark.only("postgresql", "mysql-rr", "sqlite")
SERVERS = pytest.mark.only("postgresql", "mysql-rr")
ADD_ONE = "UPDATE wallets SET gold = gold + 1 WHERE id = 1024"
ROUTINES = {
    "postgresql": [
        "CREATE OR REPLACE FUNCTION pay(n int) RETURNS int LANGUAGE sql "
        "AS 'UPDATE wallets SET gold = gold + n WHERE id = 1024 AND n > 0; SELECT 1'",
        f"CREATE OR REPLACE PROCEDURE pay_up() LANGUAGE sql AS '{ADD_ONE}'",
        "CREATE OR REPLACE PROCEDURE pay_and_commit() LANGUAGE plpgsql "
        f"AS 'BEGIN {ADD_ONE}; COMMIT; END'",
    ],
    "mysql": [
        "CREATE FUNCTION IF NOT EXISTS pay(n int) RETURNS int READS SQL DATA "
        "BEGIN UPDATE wallets SET gold = gold + n WHERE id = 1024; RETURN 1; END",
        f"CREATE PROCEDURE IF NOT EXISTS pay_up() {ADD_ONE}",
        f"CREATE PROCEDURE IF NOT EXISTS pay_and_commit() BEGIN {ADD_ONE}; COMMIT; END",
    ],
}
WRITES = {
    "postgresql": [
        "SELECT pay(1)",
        "CALL pay_up()",
        f"DO $$ BEGIN {ADD_ONE}; END $$",
        f"WITH w AS ({ADD_ONE} RETURNING id) SELECT * FROM w",
    ],
    "mysql": [
        "SELECT pay(1)",
        "SET @paid = pay(1)",
        "CALL pay_up()",
        "CALL pay_and_commit()",
        f"WITH w AS (SELECT 1) {ADD_ONE}",
        "REPLACE INTO wallets SELECT id, gold + 1 FROM wallets WHERE id = 1024",
    ],
    "sqlite": [
        f"WITH w AS (SELECT 1) {ADD_ONE}",
        "REPLACE INTO wallets SELECT id, gold + 1 FROM wallets WHERE id = 1024",
    ],
}


@pytest.fixture
def kind(db):
    kind = db.name.partition("-")[0]
    for statement in ROUTINES.get(kind, ()):
        db.sql(statement)
    return kind


def run(bank, *statements):
    with bank.transaction() as t:
        return [t.sql(each) for each in statements][-1]


def run_in_autocommit(bank, framework, statement):
    if framework == "django":
        with bank.errors.connection.cursor() as cursor:
            cursor.execute(statement)
    elif framework == "peewee":
        bank.db.execute_sql(statement)
    else:
        with bank.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            connection.exec_driver_sql(statement)


def keyed(bank, handler):
    return bank.locks.guard(lambda key: handler(), user=lambda key: 1024, once="key", label="buy")


def assert_checked_and_applied_once(bank, rival, db, write):
    before = db.gold()
    with bank.locks.hold(1024):
        bank.gold()
        rival(wallet=2048)
        with pytest.raises(LockLost):
            write()
    assert db.gold() == before
    db.sql("DELETE FROM userlock_receipts")
    buy = keyed(bank, lambda: [write(), 1 / 0])
    for error in (ZeroDivisionError, AnswerLost):
        with pytest.raises(error):
            buy("k")
    assert db.gold() == before + 1


@EACH
def test_each_spelling_of_a_write(bank, rival, db, kind):
    for statement in WRITES[kind]:
        assert_checked_and_applied_once(bank, rival, db, lambda s=statement: run(bank, s))


@pytest.mark.only("postgresql", "mysql-rr", "sqlite", "django", "peewee")
def test_each_spelling_of_a_write_in_autocommit(bank, rival, db, kind, framework):
    for statement in [*WRITES[kind], *["CALL pay_and_commit()"] * (kind == "postgresql")]:
        write = lambda s=statement: run_in_autocommit(bank, framework, s)  # noqa: E731
        assert_checked_and_applied_once(bank, rival, db, write)


@pytest.mark.only("postgresql", "mysql-rr", "sqlalchemy")
def test_a_procedure_under_autocommit_is_checked_ahead(bank, rival, db, kind, framework):
    write = lambda: run_in_autocommit(bank, framework, "CALL pay_and_commit()")  # noqa: E731
    assert_checked_and_applied_once(bank, rival, db, write)


@pytest.mark.only("postgresql", "sqlalchemy", "django", "psycopg", "psycopg2")
def test_a_write_that_is_sent_together_with_its_commit(bank, rival, db):
    assert_checked_and_applied_once(bank, rival, db, lambda: run(bank, f"{ADD_ONE}; COMMIT"))


@pytest.mark.only("mysql-rr", "sqlalchemy", "dbapi")
def test_turning_autocommit_on_is_a_commit(bank, rival, db):
    write = lambda: run(bank, ADD_ONE, "SET autocommit=1", "SET autocommit=0")  # noqa: E731
    assert_checked_and_applied_once(bank, rival, db, write)


@pytest.mark.only("mysql-rr", "sqlalchemy", "pymysql")
def test_a_procedure_that_has_committed_is_not_reported_as_rolled_back(bank, rival, db, kind):
    with bank.locks.hold(1024), bank.transaction() as t:
        t.sql("CALL pay_and_commit()")
        rival(wallet=2048)
    assert db.gold() == 1


@pytest.mark.only("mysql-rr", "sqlalchemy", "django")
def test_each_of_two_procedures_is_checked_before_it_runs(bank, rival, db, kind):
    with pytest.raises(LockLost), bank.locks.hold(1024), bank.transaction() as t:
        t.sql("CALL pay_and_commit()")
        rival(wallet=2048)
        t.sql("CALL pay_and_commit()")
    assert db.gold() == 1


@SERVERS
def test_truncate_is_a_write(bank, rival, db):
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        with pytest.raises(LockLost):
            run(bank, "TRUNCATE wallets")
    assert db.gold() == 100


@pytest.mark.only("postgresql", "mysql-rr", "sqlalchemy", "django", "dbapi")
def test_a_functions_write_from_before_the_lock_stays(bank, db, kind):
    with bank.transaction() as t:
        t.sql("SELECT pay(1)")
        with bank.locks.hold(1024):
            t.load(2048)
    assert db.gold() == 1


@EACH
def test_a_read_uses_up_no_key_and_is_never_refused(bank, rival, db, kind):
    harmless = {"postgresql": "pay(0)", "mysql": "connection_id()", "sqlite": "zeroblob(1)"}[kind]
    reads = ["SELECT 1 FROM wallets WHERE 'delete' = 'for update' -- insert", f"SELECT {harmless}"]

    def read_and_fail():
        bank.gold()
        rival()
        run(bank, *reads)
        raise ZeroDivisionError

    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            keyed(bank, read_and_fail)("k")


@EACH
def test_a_plain_read_costs_only_the_read_of_the_version(bank, statements):
    with bank.locks.hold(1024):
        run(bank, "SELECT count(*), max(lower('delete')) FROM wallets")
    assert statements.count("SELECT") == 1


@pytest.mark.only("postgresql", "mysql-rr", "sqlalchemy", "django", "dbapi")
def test_a_read_only_transaction_is_never_broken(bank, db, kind):
    calls = []
    db.sql("DROP FUNCTION IF EXISTS price")
    how = "LANGUAGE sql AS 'SELECT 30'" if kind == "postgresql" else "DETERMINISTIC RETURN 30"
    db.sql(f"CREATE FUNCTION price() RETURNS int {how}")

    def look():
        calls.append(t.sql("SELECT txid_current() > 0" if kind == "postgresql" else "SELECT 1"))
        return t.sql("SELECT price()")[0][0]

    for _ in range(2):
        with bank.transaction() as t:
            t.sql("SET TRANSACTION READ ONLY")
            assert keyed(bank, look)("k") == 30
    assert len(calls) == 1


def age_rows(db, seconds):
    db.sql(f"UPDATE userlock_versions SET written_at = written_at - {seconds}")


@EACH
@pytest.mark.parametrize(
    ("is_lost", "rival_was", "is_refused"),
    [(False, 0, True), (False, 59, False), (True, 0, True), (True, 60, True), (True, 65, False)],
)
def test_a_rival_that_committed_during_a_pause(bank, rival, db, is_lost, rival_was, is_refused):
    """The handler has read a cache, and is paused for a minute before its first statement."""
    with bank.locks.hold(1024) as lease:
        lease._acquisition.entered_at -= 60
        rival()
        age_rows(db, rival_was)
        if is_lost:
            lose(bank.locks, 1024)
        with pytest.raises(LockLost) if is_refused else nullcontext():
            bank.set_gold(1)
    assert db.gold() == (100 if is_refused else 1)


@pytest.mark.only("postgresql", "sqlalchemy")
@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("theirs", ["bag", "mail", None])
def test_during_a_pause_only_a_conflicting_commit_counts(bank, rival, is_lost, theirs):
    with bank.locks.hold(1024, resources={"mail"}) as lease:
        lease._acquisition.entered_at -= 60
        rival(resources=theirs and {theirs})
        if is_lost:
            lose(bank.locks, 1024)
        with nullcontext() if theirs == "bag" else pytest.raises(LockLost):
            bank.set_gold(1)


@pytest.mark.only("postgresql", "sqlalchemy")
def test_a_loss_after_the_first_read_refuses_nothing(bank, rival):
    rival()
    with bank.locks.hold(1024):
        bank.gold()
        lose(bank.locks, 1024)
        bank.credit()


@pytest.mark.only("postgresql", "sqlalchemy")
@pytest.mark.parametrize(("mine", "theirs"), [("01024", 1024), (1024, "+1024")])
def test_another_spelling_of_the_id_is_a_rival(bank, rival, mine, theirs):
    with bank.locks.hold(mine):
        bank.gold()
        rival(theirs)
        with pytest.raises(LockLost):
            bank.credit()


@pytest.mark.only("postgresql", "sqlalchemy", "django", "dbapi")
def test_a_serialization_failure_is_left_to_the_handlers_own_retry(bank, db):
    """Each transaction reads the wallet that the other writes, and they are of different users."""
    failures = []

    def other():
        with db.admin.begin() as connection:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            connection.exec_driver_sql("SELECT gold FROM wallets WHERE id = 1024")
            connection.exec_driver_sql("UPDATE wallets SET gold = 7 WHERE id = 2048")

    with bank.locks.hold(1024) as lease:
        for is_first in (True, False):
            try:
                with bank.transaction() as t:
                    t.sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
                    t.load(2048)
                    t.sql(ADD_ONE)
                    if is_first:
                        other()
            except bank.errors.OperationalError as error:
                failures.append(error)
        assert (len(failures), "serialize" in str(failures[0]), lease.locked) == (1, True, True)
    assert db.gold() == 1


@pytest.mark.only("postgresql-rr")
def test_a_commit_for_another_resource_is_left_to_the_retry_too(bank, rival):
    rival(wallet=2048)
    with bank.locks.hold(1024, resources={"mail"}):
        with pytest.raises(bank.errors.OperationalError):
            bank.credit(reached=lambda at: "write" in at and rival(wallet=2048, resources={"bag"}))
        bank.credit()
    assert bank.gold() == 1


@pytest.mark.only("postgresql", "sqlalchemy")
def test_a_deadlock_in_the_check_stays_the_databases_error(bank, db):
    with bank.locks.hold(1024):
        bank.credit()
    blocked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"

    def close_the_circle():
        until(lambda: db.sql(blocked) == [(1,)])
        with suppress(bank.errors.OperationalError):
            other.exec_driver_sql(ADD_ONE)

    with bank.locks.hold(1024) as lease, db.admin.connect() as other:
        other.exec_driver_sql("SET LOCAL deadlock_timeout = '60s'")
        other.connection.cursor().execute("SELECT FROM userlock_versions FOR UPDATE")
        task = Task(close_the_circle)
        with pytest.raises(bank.errors.OperationalError, match="deadlock"):
            run(bank, "SET LOCAL deadlock_timeout = '1s'", ADD_ONE)
        task.result()
        assert lease.locked


@pytest.mark.only("sqlite", "sqlalchemy")
def test_once_is_not_fooled_by_a_function_of_sqlites(bank, rival, db):
    def write():
        with bank.transaction() as t:
            raw = t.session.connection()._dbapi_connection.dbapi_connection
            raw.create_function("pay", 0, lambda: raw.execute(ADD_ONE).rowcount)
            t.sql("SELECT pay()")

    assert_checked_and_applied_once(bank, rival, db, write)


@pytest.mark.only("postgresql", "sqlalchemy")
def test_a_transaction_that_turns_read_only_after_its_write(bank, rival, db):
    write = lambda: run(bank, ADD_ONE, "SET TRANSACTION READ ONLY")  # noqa: E731
    assert_checked_and_applied_once(bank, rival, db, write)
