"""A driver's transaction begins and ends where it would without userlock."""

from contextlib import closing, nullcontext, suppress

import pytest

from tests.support import is_free, throughout
from tests.support.actors import Task
from userlock import LockLost, Once
from userlock._sql.driver import Driver

DEBIT = "UPDATE wallets SET gold = gold - 50 WHERE id = 1024"


@pytest.fixture
def connection(bank):
    with closing(bank.database.connect()) as connection:
        yield connection


def run(connection, statement):
    (cursor := connection.cursor()).execute(statement)
    return cursor.fetchall() if cursor.description else None


@pytest.mark.only("psycopg", "psycopg2")
@pytest.mark.parametrize("has_error", [False, True])
def test_a_block_that_is_one_transaction_even_in_autocommit(
    bank, db, connection, framework, has_error
):
    connection.autocommit = True
    block = connection.pipeline() if framework == "psycopg" else connection
    with pytest.raises(Exception, match="zero") if has_error else nullcontext():
        with bank.locks.hold(1024), block:
            run(connection, DEBIT)
            run(connection, f"UPDATE wallets SET gold = 1 / {int(not has_error)} WHERE id = 2048")
    assert (db.gold(), connection.autocommit) == (0 if has_error else -50, True)


@pytest.mark.only("psycopg")
def test_a_rival_refuses_a_write_in_a_pipeline_in_autocommit(bank, db, connection, rival):
    connection.autocommit = True
    with pytest.raises(LockLost), bank.locks.hold(1024), connection.pipeline():
        run(connection, "SELECT 1")
        rival()
        run(connection, DEBIT)
    assert db.gold() == 100


@pytest.mark.only("psycopg")
@pytest.mark.parametrize("is_piped", [False, True])
def test_our_reads_do_not_turn_a_transaction_block_into_a_savepoint(bank, db, connection, is_piped):
    @bank.locks.guard(user=lambda key: 1024, once="key")
    def buy(key):
        with connection.pipeline() if is_piped else nullcontext(), connection.transaction():
            run(connection, DEBIT)

    assert is_piped or connection.pgconn
    buy("a")
    assert db.gold() == -50


@pytest.mark.only("psycopg", "pymysql", "sqlite3")
def test_a_transaction_that_a_statement_ends_leaves_nothing_to_the_next(
    bank, db, connection, rival
):
    @bank.locks.guard(user="user", once=Once("key", payload=False))
    def buy(user, key, ending):
        run(connection, DEBIT)
        run(connection, ending)
        assert 1 / (ending == "COMMIT")

    with suppress(ZeroDivisionError):
        buy(1024, "a", "ROLLBACK")
    rival()
    buy(2048, "a", "COMMIT")
    buy(1024, "a", "COMMIT")
    assert db.gold() == 0


@pytest.mark.only("sqlite3")
def test_a_read_on_sqlite_is_over_without_a_commit(bank, db, connection, rival):
    with bank.locks.hold(2048):
        run(connection, "SELECT 1")
    rival(2048, 2048)
    with bank.locks.hold(1024):
        run(connection, DEBIT)
        connection.commit()
    assert db.gold() == -50


@pytest.mark.only("sqlite3")
def test_sqlite_tells_of_the_handlers_own_statement(bank, connection):
    connection.isolation_level = None
    with bank.locks.hold(1024):
        run(connection, "INSERT INTO wallets VALUES (7, 0)")
        assert run(connection, "SELECT last_insert_rowid()") == [(3,)]
        run(connection, f"{DEBIT} AND gold > 50")
        assert run(connection, "SELECT changes()") == [(0,)]


@pytest.mark.only("pymysql", "MySQLdb")
def test_a_write_after_mysql_has_ended_the_transaction_is_checked(bank, db, connection, rival):
    connection.autocommit(True)
    with pytest.raises(LockLost), bank.locks.hold(1024):
        connection.begin()
        run(connection, "CREATE TABLE scratch (a INT)")
        rival()
        run(connection, DEBIT)
    assert db.gold() == 100


@pytest.mark.only("psycopg")
def test_a_refused_commit_releases_the_user_without_a_rollback(bank, connection, rival):
    with bank.locks.hold(1024):
        run(connection, DEBIT)
    rival(wallet=2048)
    with pytest.raises(LockLost):
        connection.commit()
    assert is_free(bank.locks)


@pytest.mark.only("psycopg")
def test_a_transaction_that_a_setting_turns_read_only_keeps_its_write(bank, db, connection):
    with bank.locks.hold(1024):
        run(connection, DEBIT)
        run(connection, "SET LOCAL transaction_read_only = on")
        connection.commit()
    assert db.gold() == -50


@pytest.mark.only("psycopg")
def test_the_answer_is_stored_although_the_callers_connection_has_died(bank, db, connection):
    ((process,),), charges = run(connection, "SELECT pg_backend_pid()"), []
    connection.commit()

    @bank.locks.guard(user=lambda key: 1024, once="key")
    def charge(key):
        charges.append(db.sql(f"SELECT pg_terminate_backend({process}, 9000)"))

    charge("a"), charge("a")
    assert len(charges) == 1


@pytest.mark.only("psycopg")
def test_a_thread_that_takes_the_connection_from_a_pool_waits_for_our_read(
    bank, db, connection, monkeypatch
):
    def roll_back_a_debit():
        run(connection, DEBIT)
        connection.rollback()

    def query_beside_another_thread(*call):
        others.append(Task(roll_back_a_debit))
        throughout(0.2, lambda: not others[0].done)
        return query(*call)

    others, query = [], Driver.query
    monkeypatch.setattr(Driver, "query", query_beside_another_thread)
    assert (bank.locks.receipt(1024, "a"), others[0].result(), db.gold()) == (None, None, 0)
