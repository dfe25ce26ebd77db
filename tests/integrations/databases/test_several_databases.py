"""A trade in one SQLAlchemy session that spans two databases."""

from contextlib import suppress

import pytest
from sqlalchemy import event, text
from sqlalchemy.orm import Session

from tests.support.actors import Task
from tests.support.banks import Base, new_engine
from userlock import AnswerLost, LockLost, UserLock
from userlock.integrations.sqlalchemy import Database

SELLER, BUYER = ("KR", 1), ("US", 1)


@pytest.fixture
def engines(tmp_path):
    engines = {region: new_engine(f"sqlite:///{tmp_path}/{region}.db") for region in ("KR", "US")}
    for engine in engines.values():
        Base.metadata.create_all(engine)
        Database(engine).create_tables()
        with engine.begin() as connection:
            connection.execute(text("INSERT INTO wallets VALUES (1, 100)"))
    yield engines
    for engine in engines.values():
        engine.dispose()


@pytest.fixture
def locks(engines):
    with UserLock("memory://", database=Database(lambda user: engines[user.region])) as locks:
        yield locks


def gold_in(engines):
    def read(engine):
        with engine.connect() as connection:
            return connection.scalar(text("SELECT gold FROM wallets"))

    return [read(each) for each in engines.values()]


def trade_on(locks, engines, after_reading=tuple):
    @locks.guard(user=lambda key: BUYER, also=lambda key: [SELLER], once="key")
    def trade(key):
        gold = gold_in(engines)
        after_reading()
        with Session() as session, session.begin():
            for engine, new in zip(engines.values(), [gold[0] + 50, gold[1] - 50], strict=True):
                statement = text(f"UPDATE wallets SET gold = {new}")
                session.execute(statement, bind_arguments={"bind": engine})
        return "traded"

    return trade


@pytest.mark.parametrize("user", [SELLER, BUYER])
def test_a_rival_in_either_database_stops_both_commits(locks, engines, user):
    def rival():
        with UserLock("memory://rival", database=locks.database) as other, other.hold(user):
            with engines[user[0]].begin() as connection:
                connection.execute(text("UPDATE wallets SET gold = gold"))

    with pytest.raises(LockLost):
        trade_on(locks, engines, lambda: Task(rival).result())("a")
    assert gold_in(engines) == [100, 100]


@pytest.mark.parametrize("survivor", ["KR", "US"])
def test_a_trade_that_died_between_its_commits_does_not_run_again(locks, engines, survivor):
    def commit_only_the_survivor(connection):
        if connection.engine is engines[survivor]:
            connection.connection.commit()
        else:
            connection.connection.rollback()

    trade, listeners = trade_on(locks, engines), ("commit", commit_only_the_survivor)
    for engine in engines.values():
        event.listen(engine, *listeners)
    trade("a")
    for engine in engines.values():
        event.remove(engine, *listeners)
    half_done = gold_in(engines)
    with suppress(AnswerLost):
        trade("a")
    assert (gold_in(engines), half_done.count(100)) == (half_done, 1)


def test_a_trade_is_replayed(locks, engines):
    trade = trade_on(locks, engines)
    assert ([trade("a"), trade("a")], gold_in(engines)) == (["traded"] * 2, [150, 50])


@pytest.mark.parametrize("is_open", [False, True])
def test_a_gift_leaves_a_receipt_in_the_givers_database_too(locks, engines, is_open):
    @locks.guard(user=lambda *_: BUYER, also=lambda *_: [SELLER], once="key", label="gift")
    def gift(connection, key):
        connection.execute(text("UPDATE wallets SET gold = gold + 1"))
        if not is_open:
            connection.commit()

    with engines["KR"].connect() as connection:
        gift(connection, "a")
        connection.commit()
        gift(connection, "b")
    states = [locks.receipt(BUYER, key, "gift") for key in "ab"]
    assert (states[0].state, states[1] is None) == ("answered", is_open)
