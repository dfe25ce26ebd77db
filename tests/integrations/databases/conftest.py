from contextlib import ExitStack
from typing import NamedTuple
from uuid import uuid4

import pytest
from sqlalchemy import inspect, text

from tests.support.actors import Task
from tests.support.banks import BANKS, Base, new_engine
from tests.support.databases import MySql, Postgres
from tests.support.manual import ROOT
from tests.support.plain_banks import DRIVERS, IS_HERE
from userlock import UserLock
from userlock._sql.driver import Driver
from userlock._sql.prepared import Prepared
from userlock.integrations.sqlalchemy import Database

# Django's default for MySQL is READ COMMITTED, and the server's own is REPEATABLE READ.
SET_UPS = {
    "postgresql": ("postgresql", None),
    "postgresql-rr": ("postgresql", "REPEATABLE READ"),
    "mysql-rc": ("mysql", "READ COMMITTED"),
    "mysql-rr": ("mysql", "REPEATABLE READ"),
    "sqlite": ("sqlite", None),
}

ORMS = ("sqlalchemy", "django")
USUAL = ["postgresql", "mysql-rr", "sqlite"]
WITH_PROCESSES = [
    ("postgresql", "sqlalchemy"),
    ("postgresql", "django"),
    ("mysql-rr", "django"),
    ("sqlite", "django"),
    ("sqlite", "peewee"),
]


class Db(NamedTuple):
    name: str
    url: str
    isolation: str | None
    admin: object  # an engine that only a rival's lock knows

    def gold(self):
        return self.sql("SELECT gold FROM wallets WHERE id = 1024")[0][0]

    def sql(self, statement):
        with self.admin.begin() as connection:
            result = connection.execute(text(statement))
            return [tuple(row) for row in result] if result.returns_rows else None


def set_ups_of(framework):
    """The rule does not depend on the library, so the later ones meet one isolation level each."""
    if framework in ORMS:
        return [*SET_UPS]
    if framework == "peewee":
        return USUAL
    return [each for each in USUAL if each.startswith(DRIVERS[framework]) and IS_HERE[framework]]


def is_slow(metafunc, only, set_up, framework):
    """The rule itself always runs on every pair. Other tests leave some pairs to `--slow`."""
    module = metafunc.module.__name__.rpartition(".")[2]
    if "start_tellers" in metafunc.fixturenames or module == "test_interrupts":
        return (set_up, framework) not in WITH_PROCESSES
    if module in ("test_rule", "test_dbapi", "test_writes") or framework in only:
        return False
    is_rare = set_up not in USUAL and set_up not in only
    return is_rare or framework in ("psycopg2", "pg8000", "mysql.connector")


def pytest_generate_tests(metafunc):
    """`@pytest.mark.only(...)` narrows a test to some set-ups or libraries."""
    only = {name for mark in metafunc.definition.iter_markers("only") for name in mark.args}
    given = {name for m in metafunc.definition.iter_markers("parametrize") for name in m.args[0]}
    wanted = [each for each in ("set_up", "framework") if each in {*metafunc.fixturenames} - given]
    only |= {*DRIVERS} if "dbapi" in only else set()
    set_ups = [name for name in SET_UPS if name in only] or SET_UPS
    frameworks = [name for name in BANKS if name in only] or BANKS
    if len(wanted) == 2:
        pairs = [(s, f) for f in frameworks for s in set_ups if s in set_ups_of(f)]
        slow = {pair: [pytest.mark.slow] * is_slow(metafunc, only, *pair) for pair in pairs}
        metafunc.parametrize(wanted, [pytest.param(*pair, marks=slow[pair]) for pair in pairs])
    elif wanted:
        metafunc.parametrize(wanted[0], set_ups if wanted == ["set_up"] else frameworks)


@pytest.fixture(scope="session")
def postgresql():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with MySql() as server:
        yield server


@pytest.fixture(scope="session")
def admins():
    """An engine for each server. Connecting anew would take most of a test's time."""
    yield (engines := {})
    for engine in engines.values():
        engine.dispose()


@pytest.fixture
def db(request, set_up, tmp_path, admins):
    """Empty tables, and two wallets without gold."""
    kind, isolation = SET_UPS[set_up]
    if kind == "sqlite":
        url = f"sqlite:///{tmp_path}/bank.db"
        db = Db(set_up, url, isolation, new_engine(url))
        db.sql("PRAGMA journal_mode = WAL")
    else:
        url = request.getfixturevalue(kind).url
        admins[url] = admins.get(url) or new_engine(url, pool_pre_ping=True)
        db = Db(set_up, url, isolation, admins[url])
    with db.admin.begin() as connection:
        there = inspect(connection).get_table_names()
        for table in [*Base.metadata.sorted_tables, *Database.metadata.sorted_tables]:
            if table.name in there:
                connection.execute(table.delete())
            else:
                table.create(connection)
        connection.execute(text("INSERT INTO wallets VALUES (1024, 0), (2048, 0)"))
    yield db
    db.sql("DROP TABLE IF EXISTS scratch")
    if kind == "sqlite":
        db.admin.dispose()


@pytest.fixture
def open_bank(db, framework):
    with ExitStack() as stack:

        def open_bank(lock_url=None, url=db.url, **settings):
            lock_url = lock_url or f"memory://{uuid4()}"
            return stack.enter_context(BANKS[framework](url, db.isolation, lock_url, **settings))

        yield open_bank


@pytest.fixture
def start_tellers(run, db):
    def start(*frameworks):
        """Processes of the bank. Every second one runs under gevent."""
        tellers = [
            run("tests.support.teller", each, db.url, db.isolation, patched=n % 2, folder=ROOT)
            for n, each in enumerate(frameworks)
        ]
        assert [teller.hear() for teller in tellers] == ["ready"] * len(tellers)
        return tellers

    return start


@pytest.fixture
def events():
    return []


@pytest.fixture
def bank(open_bank, events):
    return open_bank(on_event=events.append)


@pytest.fixture(params=["the lock alone", "checked"])
def locks(request, bank, events):
    if request.param == "checked":
        yield bank.locks
    else:
        with UserLock("memory://alone", region="KR", on_event=events.append) as locks:
            yield locks


@pytest.fixture
def rival(db):
    """Commits for a user from another thread, past a lock that keeps nobody out."""
    engine = db.admin
    with UserLock(f"memory://{uuid4()}", region="KR", database=Database(engine)) as locks:

        def commit(user, wallet, options):
            with locks.hold(user, **options), engine.begin() as connection:
                connection.execute(
                    text(f"UPDATE wallets SET gold = gold + 100 WHERE id = {wallet}")
                )

        yield lambda user=1024, wallet=1024, **options: Task(commit, user, wallet, options).result()


@pytest.fixture
def statements(monkeypatch):
    """The first word of each statement that userlock itself sends."""
    sent, execute, query_after, query = [], Driver._execute, Driver.query_after, Prepared.query

    def noted(self, statement, *more):
        sent.extend(each.split()[0] for each in statement.split(";"))
        return execute(self, statement, *more)

    def prepared_noted(self, statement, *more):
        sent.append(statement.split()[0])
        return query(self, statement, *more)

    def both_noted(self, *both):
        before, rows = len(sent), query_after(self, *both)
        sent[before:] = [each.split()[0] for each in both]
        return rows

    monkeypatch.setattr(Driver, "_execute", noted)
    monkeypatch.setattr(Driver, "query_after", both_noted)
    monkeypatch.setattr(Prepared, "query", prepared_noted)
    return sent
