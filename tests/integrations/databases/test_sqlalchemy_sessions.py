"""Ways of using a SQLAlchemy session that keeping a user, or reading again, could harm."""

import asyncio
import gc

import pytest
from sqlalchemy import event, insert, select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.support import is_free, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.banks import Wallet
from userlock import LockLost, UserLock

pytestmark = pytest.mark.only("sqlalchemy")
ONE = pytest.mark.only("postgresql")
IN_TRANSACTION = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction'"


@ONE
@pytest.mark.parametrize("ending", ["commit", "rollback", "close", "invalidate"])
def test_unflushed_changes_keep_the_user_until_another_thread_ends_them(bank, locks, ending):
    with Session(bank.engine) as session:
        with locks.hold(1024):
            session.get(Wallet, 1024).gold += 1
        assert not is_free(locks)
        Task(getattr(session, ending)).result()
        assert (is_free(locks), bank.gold()) == (True, int(ending == "commit"))


@ONE
@pytest.mark.parametrize("is_flushed", [False, True])
def test_a_session_that_is_dropped_ends_the_keeping_and_its_transaction(
    bank, locks, db, is_flushed
):
    session = Session(bank.engine)
    with locks.hold(1024):
        session.get(Wallet, 1024).gold += 1
        if is_flushed:
            session.flush()
    assert not is_free(locks)
    del session
    gc.collect()
    until(lambda: is_free(locks) and db.sql(IN_TRANSACTION) == [(0,)], patience=5)
    assert db.gold() == 0


@pytest.mark.only("postgresql", "mysql-rr")
def test_a_session_that_is_never_closed_serves_request_after_request(bank, locks, rival):
    with Session(bank.engine) as session:
        wallet = session.get(Wallet, 1024)
        for _ in range(3):
            rival()
            with locks.hold(1024):
                wallet.gold += 1
                session.commit()
            assert (is_free(locks), wallet.gold % 101) == (True, 0)


@ONE
@pytest.mark.parametrize("mode", ["conditional_savepoint", "create_savepoint"])
def test_a_test_suite_that_joins_its_sessions_to_a_transaction(bank, locks, db, mode):
    with bank.engine.connect() as connection:
        outer = connection.begin()
        for gold in (1, 2):
            with Session(connection, join_transaction_mode=mode) as session:
                wallet = session.get(Wallet, 1024)
                with locks.hold(1024, wait=0):
                    wallet.gold += 1
                session.commit()
                assert (is_free(locks), wallet.gold) == (True, gold)
        outer.rollback()
    assert db.gold() == 0


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
def test_a_job_that_streams_rows_keeps_its_cursor_through_a_wait(bank, locks, db):
    with db.admin.begin() as connection:
        connection.execute(insert(Wallet), [{"id": n, "gold": 0} for n in range(1, 9)])

    def job():
        query = select(Wallet.id).order_by(Wallet.id).execution_options(yield_per=2)
        with Session(bank.engine) as session:
            for number in session.scalars(query):
                with locks.hold(number):
                    bank.credit(number)

    with Holder(locks, 3):
        task = Task(job)
        until_queued(locks, user=3)
    task.result()
    assert db.sql("SELECT count(*), sum(gold) FROM wallets") == [(10, 10)]


@ONE
def test_a_batch_of_many_users_in_one_transaction(bank, locks, db):
    """The benchmark runs this for 10,000 users."""
    with db.admin.begin() as connection:
        connection.execute(insert(Wallet), [{"id": n, "gold": 0} for n in range(1, 299)])
    with Session(bank.engine) as session, session.begin():
        for wallet in session.scalars(select(Wallet)).all():
            with locks.hold(wallet.id):
                wallet.gold += 1
    assert db.sql("SELECT count(*), sum(gold) FROM wallets") == [(300, 300)]
    assert all(is_free(locks, n) for n in range(1, 299))


@pytest.mark.only("postgresql", "sqlite")
def test_a_write_through_the_drivers_own_connection_is_checked(bank, rival, db):
    with pytest.raises(LockLost), bank.locks.hold(1024), Session(bank.engine) as session:
        session.get(Wallet, 1024)
        rival()
        cursor = session.connection().connection.cursor()
        cursor.execute("UPDATE wallets SET gold = 1 WHERE id = 1024")
        session.commit()
    assert db.gold() == 100


@pytest.mark.only("sqlite")
def test_an_async_engine_is_left_alone(bank, db):
    async def credit():
        engine = create_async_engine(db.url.replace("sqlite:", "sqlite+aiosqlite:"))
        async with AsyncSession(engine) as session:
            (await session.get(Wallet, 1024)).gold += 1
            await session.commit()
            await session.execute(text("SELECT 1"))
        await engine.dispose()

    Task(asyncio.run, credit()).result()
    assert db.gold() == 1


@pytest.mark.only("mysql-rr")
def test_objects_that_stream_from_mysql_are_not_expired(bank, db, caplog):
    with db.admin.begin() as connection:
        connection.execute(insert(Wallet), [{"id": n, "gold": 1} for n in range(1, 9)])
    total = 0
    with UserLock("memory://", region="KR") as locks, Session(bank.engine) as session:
        for wallet in session.scalars(select(Wallet).execution_options(yield_per=2)):
            with locks.hold(wallet.id):
                total += wallet.gold
    assert (total, caplog.text.count("streaming rows from MySQL")) == (8, 1)


@ONE
def test_a_cursor_from_before_the_hold_keeps_the_user(bank, locks):
    with Session(bank.engine) as session:
        cursor = session.connection().connection.cursor()
        with locks.hold(1024):
            cursor.execute("UPDATE wallets SET gold = 1")
        assert not is_free(locks)


@ONE
def test_a_session_whose_connection_has_died_does_not_stop_a_hold(bank, locks, db):
    with Session(bank.engine) as session:
        db.sql(
            f"SELECT pg_terminate_backend({session.scalar(text('SELECT pg_backend_pid()'))}, 9000)"
        )
        assert visit(locks).fence
        with pytest.raises(bank.errors.SQLAlchemyError):
            session.get(Wallet, 1024)


@pytest.mark.only("sqlite")
def test_a_begin_that_a_listener_sends_does_not_swallow_the_answer(bank):
    event.listen(bank.engine, "connect", lambda raw, _: setattr(raw, "isolation_level", None))
    event.listen(bank.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    charges = []

    @bank.locks.guard(user=lambda *_: 1024, once="key")
    def charge(session, key):
        charges.append(session.get(Wallet, 1024).gold)

    for _ in range(2):
        with Session(bank.engine) as session:
            charge(session, "a")
    assert charges == [0]
