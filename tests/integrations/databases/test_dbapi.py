"""Every way in which a driver's connection or cursor writes or commits is checked."""

import io
from contextlib import closing, nullcontext

import pytest

from tests.support.plain_banks import connect, login_of
from userlock import LockLost, LockUsageError, UserLock
from userlock.integrations.dbapi import Database

WRITE = "INSERT INTO wallets VALUES (7, 0)"


def write(connection):
    connection.cursor().execute(WRITE)


def with_block(connection):
    with connection:
        write(connection)


def transaction_block(connection):
    with connection.transaction(), connection.transaction():
        write(connection)


def through_the_cursors_connection(connection):
    (cursor := connection.cursor()).execute(WRITE)
    cursor.connection.commit()


def shortcut(connection):
    connection.execute(WRITE)
    connection.commit()


def pipeline(connection):
    with connection.pipeline():
        write(connection)
        connection.commit()


def copy(connection):
    with connection.cursor().copy("COPY wallets FROM STDIN") as rows:
        rows.write_row((7, 0))
    connection.commit()


def copy_from(connection):
    connection.cursor().copy_from(io.StringIO("7\t0\n"), "wallets")
    connection.commit()


def copy_expert(connection):
    connection.cursor().copy_expert("COPY wallets FROM STDIN", io.StringIO("7\t0\n"))
    connection.commit()


def begin_again(connection):
    write(connection)
    connection.begin()


def turn_autocommit_on(connection):
    write(connection)
    connection.autocommit(True)


def set_autocommit(connection):
    write(connection)
    connection.autocommit = True


def under_autocommit(connection):
    connection.autocommit = True
    write(connection)


def no_isolation_level(connection):
    write(connection)
    connection.isolation_level = None


def script(connection):
    connection.executescript(f"{WRITE};")


def quoted_savepoint(connection):
    connection.execute('SAVEPOINT "a"')
    write(connection)
    connection.execute("RELEASE a")


def script_with_a_trigger(connection):
    trigger = "CREATE TRIGGER IF NOT EXISTS t AFTER DELETE ON wallets BEGIN SELECT 1; END"
    connection.executescript(f"{trigger}; {WRITE};")


def many(connection):
    connection.cursor().executemany("INSERT INTO wallets VALUES (%s, %s)", [(7, 0)])
    connection.commit()


def procedure(connection):
    connection.cursor().callproc("open_wallet")
    connection.commit()


WAYS = {
    "psycopg": [with_block, transaction_block, shortcut, pipeline, copy, under_autocommit, many],
    "psycopg2": [with_block, copy_from, copy_expert, under_autocommit, procedure],
    "pg8000": [under_autocommit, many],
    "pymysql": [begin_again, turn_autocommit_on, procedure, through_the_cursors_connection],
    "MySQLdb": [begin_again, turn_autocommit_on, procedure],
    "mysql.connector": [set_autocommit, under_autocommit, procedure],
    "sqlite3": [
        quoted_savepoint,
        script_with_a_trigger,
        with_block,
        shortcut,
        no_isolation_level,
        script,
        through_the_cursors_connection,
    ],
}
PROCEDURES = {
    "postgresql": f"CREATE OR REPLACE FUNCTION open_wallet() RETURNS void "
    f"AS '{WRITE}' LANGUAGE sql",
    "mysql-rr": f"CREATE PROCEDURE IF NOT EXISTS open_wallet() {WRITE}",
}


@pytest.mark.only("dbapi")
def test_each_way_commits_unless_a_rival_has(bank, db, rival, framework):
    db.sql(PROCEDURES.get(db.name, "SELECT 1"))
    for way in WAYS[framework]:
        for has_rival in (True, False):
            bank.leave_all()  # the way may have changed its connection's settings
            with pytest.raises(LockLost) if has_rival else nullcontext(), bank.locks.hold(1024):
                with closing(bank.database.connect()) as connection:
                    if has_rival:
                        bank.gold()
                        rival()
                    way(connection)
            count = db.sql("SELECT count(*) FROM wallets WHERE id = 7")
            assert (way.__name__, count) == (way.__name__, [(int(not has_rival),)])
        db.sql("DELETE FROM wallets WHERE id = 7")


def options_of(driver):
    """Settings that change what the driver's cursors return, or when it raises."""
    if driver == "psycopg":
        import psycopg

        return {"row_factory": psycopg.rows.dict_row, "cursor_factory": psycopg.RawCursor}
    if driver == "psycopg2":
        from psycopg2.extras import RealDictCursor

        return {"cursor_factory": RealDictCursor}
    if driver == "pymysql":
        from pymysql.cursors import SSDictCursor

        return {"cursorclass": SSDictCursor, "use_unicode": False}
    return {"raise_on_warnings": True, "raw": True}


@pytest.mark.only("psycopg", "psycopg2", "pymysql", "mysql.connector")
def test_a_drivers_settings_do_not_disturb_the_checks(open_bank, db, rival, framework):
    bank = open_bank(options=options_of(framework))
    bank.database.create_tables()

    @bank.locks.guard(user=lambda *_: 1024, once="key")
    def buy(key, meanwhile=tuple):
        bank.set_gold(1)
        meanwhile()
        bank.set_gold(2)
        return key

    assert buy("a") == "a"
    db.sql("UPDATE wallets SET gold = 0")
    assert (buy("a"), db.gold()) == ("a", 0)
    with pytest.raises(LockLost):
        buy("b", rival)
    assert (db.gold(), bank.prune()) == (101, 0)


@pytest.mark.only("postgresql")
def test_a_pool_of_one_connection_is_enough_and_gets_it_back_clean(db):
    psycopg_pool = pytest.importorskip("psycopg_pool")
    login = login_of(db.url)
    login["dbname"] = login.pop("database")
    with psycopg_pool.ConnectionPool(kwargs=login, min_size=1, timeout=5) as pool:
        database = Database(pool.getconn, release=pool.putconn)
        with UserLock("memory://", region="KR", database=database) as locks:
            with closing(database.connect()) as connection:
                connection.execute("SELECT 1")  # as authentication would

                @locks.guard(user=lambda key: 1024, once="key")
                def buy(key):
                    connection.execute("UPDATE wallets SET gold = gold + 1")
                    connection.commit()

                buy("a"), buy("a")
                write(connection)
            with pytest.raises(LockUsageError, match="gone back to its pool"):
                connection.commit()
    assert db.sql("SELECT count(*), sum(gold) FROM wallets") == [(2, 2)]


@pytest.mark.only("sqlite")
def test_a_wrong_set_up_is_refused(db):
    with closing(connect("sqlite3", db.url)) as connection:
        with pytest.raises(LockUsageError, match="a function that opens a connection"):
            Database(connection)
    with pytest.raises(LockUsageError, match="got builtins"):
        Database(object).connect()
