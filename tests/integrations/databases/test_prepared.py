"""On PostgreSQL with psycopg 3's prepared statements, which the other tests turn off."""

import pytest
from sqlalchemy import create_engine, text

from tests.support.databases import PSYCOPG
from userlock import LockLost, LockUsageError, UserLock
from userlock._sql import versions
from userlock.integrations.sqlalchemy import Database

pytestmark = [
    pytest.mark.only("postgresql", "postgresql-rr"),
    pytest.mark.skipif(PSYCOPG != "psycopg", reason="only psycopg 3 prepares statements"),
]


@pytest.fixture
def credit(db, monkeypatch):
    monkeypatch.setattr(versions, "TRUST_CATALOG_FOR", 600)
    engine = create_engine(db.url, pool_size=1, isolation_level=db.isolation or "READ COMMITTED")
    with UserLock("memory://prepared", region="KR", database=Database(engine)) as locks:

        def credit(*users, meanwhile=lambda: None, **options):
            with locks.hold_all(1024, *users, **options), engine.begin() as connection:
                connection.execute(text("SELECT 1"))
                meanwhile()
                connection.execute(text("UPDATE wallets SET gold = gold + 1 WHERE id = 1024"))

        yield credit
    engine.dispose()


def test_with_nothing_to_defer_the_upsert_goes_alone_and_still_refuses(
    credit, rival, db, statements
):
    for _ in range(10):
        credit()
    assert statements == ["SELECT", "SET", "INSERT", *["SELECT", "INSERT"] * 9]
    with pytest.raises(LockLost):
        credit(meanwhile=lambda: rival(wallet=2048))
    for count in range(20):  # more different statements than a connection keeps cursors for
        credit(*range(count))
    assert db.gold() == 30


def test_a_hold_of_resources_always_checks_constraints_first(credit, statements):
    credit()
    credit(resources={"mail"})
    assert statements == ["SELECT", "SET", "INSERT"] * 2


def test_a_new_deferrable_constraint_is_noticed(credit, db, statements, monkeypatch):
    credit()
    db.sql("CREATE TABLE scratch (wallet BIGINT REFERENCES wallets DEFERRABLE)")
    with monkeypatch.context() as patch:
        patch.setattr(versions, "TRUST_CATALOG_FOR", 0)
        credit()
    credit()
    assert statements == ["SELECT", "SET", "INSERT"] * 3


def test_missing_tables_still_name_the_fix(credit, db):
    for _ in range(10):
        credit()
    db.sql("DROP TABLE userlock_versions")
    with pytest.raises(LockUsageError, match="create_tables"):
        credit()
    Database.metadata.create_all(db.admin)
    credit()
    assert db.gold() == 11
