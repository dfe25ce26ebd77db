"""The bank on peewee, and on each DB-API driver."""

import sqlite3
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from types import SimpleNamespace

from sqlalchemy import make_url

from userlock import UserLock
from userlock.integrations import dbapi

from .bank import Bank

DRIVERS = {
    "psycopg": "postgresql",
    "psycopg2": "postgresql",
    "pg8000": "postgresql",
    "pymysql": "mysql",
    "MySQLdb": "mysql",
    "mysql.connector": "mysql",
    "sqlite3": "sqlite",
}
# mysqlclient has to be compiled, so not every environment has it.
IS_HERE = {driver: bool(find_spec(driver.partition(".")[0])) for driver in DRIVERS}


def login_of(url):
    url = make_url(url)
    return {"host": url.host, "port": url.port, "user": url.username, "database": url.database}


def connect(driver, url, isolation=None, **options):
    login = login_of(url)
    if driver == "sqlite3":
        return sqlite3.connect(login["database"], timeout=30, check_same_thread=False, **options)
    if driver == "psycopg":
        login["dbname"] = login.pop("database")
        options.setdefault("prepare_threshold", None)  # as PgBouncer before 1.21 needs
    connection = import_module(driver).connect(**login, **options)
    if isolation:
        session = "SESSION" if DRIVERS[driver] == "mysql" else "SESSION CHARACTERISTICS AS"
        connection.cursor().execute(f"SET {session} TRANSACTION ISOLATION LEVEL {isolation}")
        connection.commit()
    return connection


class PlainTransaction:
    """`execute` takes a statement and gives its cursor."""

    _numbers = count()

    def __init__(self, execute, is_sqlite):
        self._execute, self._is_sqlite = execute, is_sqlite
        self.callbacks = []
        self.on_commit = self.callbacks.append

    def sql(self, statement):
        cursor = self._execute(statement)
        return [tuple(row) for row in cursor.fetchall()] if cursor.description else None

    def load(self, number, *, for_update=False):
        clause = " FOR UPDATE" * (for_update and not self._is_sqlite)
        ((gold,),) = self.sql(f"SELECT gold FROM wallets WHERE id = {number}{clause}")
        return SimpleNamespace(id=number, gold=gold)

    def save(self, wallet):
        self.sql(f"UPDATE wallets SET gold = {wallet.gold} WHERE id = {wallet.id}")

    @contextmanager
    def savepoint(self):
        name = f"s{next(self._numbers)}"
        self.sql(f"SAVEPOINT {name}")
        try:
            yield
        except BaseException:
            self.sql(f"ROLLBACK TO SAVEPOINT {name}")
            raise
        self.sql(f"RELEASE SAVEPOINT {name}")


class DbApiBank(Bank):
    def __init__(self, driver, url, isolation, lock_url, *, options={}, **settings):  # noqa: B006
        self.driver, self._pool = driver, []
        module = import_module(driver)
        # These drivers give the base class for most errors.
        kinds = module.Error if driver in ("pg8000", "mysql.connector") else module.OperationalError
        integrity = module.DatabaseError if driver == "pg8000" else module.IntegrityError
        self.errors = SimpleNamespace(OperationalError=kinds, IntegrityError=integrity)

        def take():
            with suppress(IndexError):
                return self._pool.pop()
            return connect(driver, url, isolation, **options)

        self.database = dbapi.Database(take, release=self._put_back)
        self.locks = UserLock(lock_url, region="KR", database=self.database, **settings)

    def _put_back(self, connection):
        with suppress(self.errors.OperationalError, import_module(self.driver).Error):
            connection.rollback()  # which fails if it is broken
            self._pool.append(connection)

    def __exit__(self, *_):
        self.locks.close()
        self.leave_all()

    def leave_all(self):
        while self._pool:
            with suppress(import_module(self.driver).Error):
                self._pool.pop().close()

    @contextmanager
    def transaction(self):
        def execute(statement):
            (cursor := connection.cursor()).execute(statement)
            return cursor

        with closing(self.database.connect()) as connection:
            yield (transaction := PlainTransaction(execute, self.driver == "sqlite3"))
            connection.commit()
        for callback in transaction.callbacks:
            callback()

    def prune(self):
        return self.database.prune()

    def leave_thread(self):
        """Its connections are in the pool."""


class PeeweeBank(Bank):
    begins_at_once = True

    def __init__(self, url, isolation, lock_url, **settings):
        import peewee

        from userlock.integrations.peewee import Database

        self.errors, login = peewee, login_of(url)
        if url.startswith("sqlite"):
            self.db = peewee.SqliteDatabase(login["database"], timeout=30)
        elif url.startswith("mysql"):
            level = f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}"
            self.db = peewee.MySQLDatabase(**login, init_command=level)
        else:
            level = (isolation or "READ COMMITTED").replace(" ", r"\ ")
            more = {"options": f"-c default_transaction_isolation={level}"} if isolation else {}
            self.db = peewee.PostgresqlDatabase(**login, **more)
        self.database = Database(self.db)
        self.locks = UserLock(lock_url, region="KR", database=self.database, **settings)

    def __exit__(self, *_):
        self.locks.close()
        self.db.close()

    @contextmanager
    def transaction(self):
        transaction = PlainTransaction(self.db.execute_sql, "Sqlite" in type(self.db).__name__)
        transaction.savepoint = self.db.atomic
        with self.db.atomic():
            yield transaction
        for callback in transaction.callbacks:
            callback()

    def prune(self):
        return self.database.prune()

    def leave_thread(self):
        self.db.close()

    def end_request(self):
        if self.db.connection()._followed.is_explicit():  # an interrupt makes atomic() skip its end
            self.db.close()
