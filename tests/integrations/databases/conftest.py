from contextlib import ExitStack
from typing import NamedTuple
from uuid import uuid4

import pytest
from sqlalchemy import text

from tests.support.actors import Task
from tests.support.banks import BANKS, Base, new_engine
from tests.support.databases import MySql, Postgres
from tests.support.manual import ROOT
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


class Db(NamedTuple):
    name: str
    url: str
    isolation: str | None
    admin: object  # an engine that no lock knows

    def gold(self):
        return self.sql("SELECT gold FROM wallets WHERE id = 1024")[0][0]

    def sql(self, statement):
        with self.admin.begin() as connection:
            result = connection.execute(text(statement))
            return [tuple(row) for row in result] if result.returns_rows else None


def pytest_generate_tests(metafunc):
    """`@pytest.mark.only(...)` narrows a test to some set-ups or one framework."""
    only = {name for mark in metafunc.definition.iter_markers("only") for name in mark.args}
    given = {name for m in metafunc.definition.iter_markers("parametrize") for name in m.args[0]}
    for fixture, names in (("set_up", SET_UPS), ("framework", BANKS)):
        if fixture in metafunc.fixturenames and fixture not in given:
            metafunc.parametrize(fixture, [name for name in names if name in only] or names)


@pytest.fixture(scope="session")
def postgresql():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with MySql() as server:
        yield server


@pytest.fixture
def db(request, set_up, tmp_path):
    """Empty tables, and two wallets without gold."""
    kind, isolation = SET_UPS[set_up]
    url = f"sqlite:///{tmp_path}/bank.db" if kind == "sqlite" else request.getfixturevalue(kind).url
    db = Db(set_up, url, isolation, new_engine(url))
    if kind == "sqlite":
        db.sql("PRAGMA journal_mode = WAL")
    for metadata in (Base.metadata, Database.metadata):
        metadata.create_all(db.admin)
        for table in metadata.tables:
            db.sql(f"DELETE FROM {table}")
    db.sql("INSERT INTO wallets VALUES (1024, 0), (2048, 0)")
    yield db
    db.sql("DROP TABLE IF EXISTS scratch")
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


@pytest.fixture
def rival(db):
    """Commits for a user from another thread, past a lock that keeps nobody out."""
    engine = new_engine(db.url)
    with UserLock(f"memory://{uuid4()}", region="KR", database=Database(engine)) as locks:

        def commit(user, wallet, options):
            with locks.hold(user, **options), engine.begin() as connection:
                connection.execute(
                    text(f"UPDATE wallets SET gold = gold + 100 WHERE id = {wallet}")
                )

        yield lambda user=1024, wallet=1024, **options: Task(commit, user, wallet, options).result()
    engine.dispose()


@pytest.fixture
def statements(monkeypatch):
    """The first word of each statement that userlock itself sends."""
    sent, execute, query_after, query = [], Driver._execute, Driver.query_after, Prepared.query

    def noted(self, statement, *more):
        sent.append(statement.split()[0])
        return execute(self, statement, *more)

    def prepared_noted(self, statement, *more):
        sent.append(statement.split()[0])
        return query(self, statement, *more)

    def both_noted(self, *both):
        sent.extend(each.split()[0] for each in both)
        return query_after(self, *both)

    monkeypatch.setattr(Driver, "_execute", noted)
    monkeypatch.setattr(Driver, "query_after", both_noted)
    monkeypatch.setattr(Prepared, "query", prepared_noted)
    return sent
