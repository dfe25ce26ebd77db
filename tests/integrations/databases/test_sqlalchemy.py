"""What is particular to SQLAlchemy, and the adapters that drop its stale objects."""

from dataclasses import dataclass
from wsgiref.util import setup_testing_defaults

import celery
import flask
import grpc
import pytest
from sqlalchemy import create_engine, event, select, text, update
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from tests.support import PATIENCE, until, until_queued
from tests.support.actors import Task
from tests.support.banks import Base, Wallet, new_engine
from tests.support.doors import grpc_server
from userlock import LockLost, LockUsageError, UserLock, locking
from userlock.adapter import Rule, Turn
from userlock.integrations.celery import UserLockTask
from userlock.integrations.flask import FlaskUserLock
from userlock.integrations.grpc import UserLockInterceptor
from userlock.integrations.sqlalchemy import Database
from userlock.integrations.wsgi import UserLockMiddleware
from userlock.pipeline import LockBehavior, Pipeline

pytestmark = pytest.mark.only("sqlalchemy")
SET_GOLD = update(Wallet).where(Wallet.id == 1024).values(gold=1)


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
@pytest.mark.parametrize("how", ["Core", "the driver's SQL", "an engine with options"])
def test_every_way_through_the_engine_is_checked(bank, rival, how):
    engine = bank.engine.execution_options(a=1) if "options" in how else bank.engine
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        with pytest.raises(LockLost), engine.connect() as connection:
            if "driver" in how:
                connection.exec_driver_sql("UPDATE wallets SET gold = 1")
            else:
                connection.execute(SET_GOLD)
            connection.commit()
    assert (bank.gold(), bank.engine.pool.checkedout()) == (100, 0)


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
def test_a_write_under_autocommit_is_a_usage_error(bank):
    with bank.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
        connection.execute(SET_GOLD.values(gold=5))
        with bank.locks.hold(1024):
            assert connection.scalar(text("SELECT max(gold) FROM wallets")) == 5
            with pytest.raises(LockUsageError, match="AUTOCOMMIT"):
                connection.execute(SET_GOLD)
            assert bank.gold() == 5
            with bank.locks.unchecked():
                connection.execute(SET_GOLD)
            connection.commit()
    assert bank.gold() == 1


@pytest.mark.only("sqlite")
def test_an_engine_that_sends_its_own_begin(bank, rival):
    bank.engine.dispose()
    event.listen(bank.engine, "connect", lambda raw, _: setattr(raw, "isolation_level", None))
    event.listen(bank.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with bank.locks.hold(1024):
        bank.credit()
        rival()
        with pytest.raises(LockLost):
            bank.credit()
    assert bank.gold() == 101


@pytest.mark.only("postgresql")
def test_a_two_phase_commit_is_checked(bank, rival):
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        with pytest.raises(LockLost), bank.engine.connect() as connection:
            transaction = connection.begin_twophase()
            connection.execute(SET_GOLD)
            transaction.prepare()
    assert bank.gold() == 100


@pytest.mark.only("mysql-rr")
def test_an_older_snapshot_on_a_second_connection_is_refused(bank, rival):
    with Session(bank.engine) as early:
        early.add(Wallet(id=7))  # or its transaction would be restarted
        early.flush()
        early.get(Wallet, 2048)
        rival()
        with bank.locks.hold(1024):
            assert bank.gold() == 100
            early.get(Wallet, 1024).gold += 1
            with pytest.raises(LockLost):
                early.commit()
    assert bank.gold() == 100


@pytest.mark.only("sqlite")
def test_each_region_has_its_own_database(db, framework, rival, tmp_path, connect):
    engines = {"KR": new_engine(db.url), "US": new_engine(f"sqlite:///{tmp_path}/us.db")}
    database = Database(lambda user: engines.get(user.region))
    database.create_tables(engines["US"])
    Base.metadata.create_all(engines["US"])
    locks = connect("memory://", database=database)
    with locks.hold_all(("KR", 1024), ("US", 1024)), engines["KR"].connect() as korea:
        korea.execute(text("SELECT 1"))
        rival()
        with engines["US"].begin() as america:
            america.execute(SET_GOLD)
        korea.execute(SET_GOLD)
        with pytest.raises(LockLost, match="KR:1024"):
            korea.commit()
    with pytest.raises(LockUsageError, match="got NoneType"), locks.hold(("EU", 1)):
        pass
    with pytest.raises(LockUsageError, match="name the engine"):
        database.prune()
    for engine in engines.values():
        engine.dispose()


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
def test_several_workers_may_create_the_tables_at_once(bank):
    for _ in range(3):
        Database.metadata.drop_all(bank.engine)
        for task in [Task(bank.database.create_tables) for _ in range(4)]:
            task.result()
    assert bank.prune() == 0


def test_wrong_arguments():
    engine = create_engine("sqlite://")
    with pytest.raises(LockUsageError, match="needs an Engine"):
        Database("sqlite://")
    with pytest.raises(LockUsageError, match=r"Database\(engine\)"):
        UserLock("memory://", database=engine)
    with pytest.raises(LockUsageError, match="Engine"):
        Database(sessionmaker(engine))


@pytest.mark.only("postgresql", "postgresql-rr", "mysql-rr", "sqlite")
def test_a_waiter_has_no_connection_and_then_no_stale_object(bank):
    session, app = scoped_session(sessionmaker(bank.engine)), flask.Flask(__name__)
    FlaskUserLock(bank.locks, user=lambda: flask.g.wallet.id).init_app(app)
    app.before_request(lambda: setattr(flask.g, "wallet", session.get(Wallet, 1024)))
    app.teardown_request(lambda _: session.remove())

    @app.post("/")
    @locking(also=lambda: [(vars(flask.g).setdefault("taker", session.get(Wallet, 2048))).id])
    def credit():
        flask.g.wallet.gold += 1
        flask.g.taker.gold += 1
        session.commit()
        return "ok"

    with bank.locks.hold_all(1024, 2048):
        request = Task(app.test_client().post, "/")
        until_queued(bank.locks)
        until(lambda: bank.engine.pool.checkedout() == 0)
        bank.set_gold(100)
        bank.set_gold(100, 2048)
    assert (request.result().text, bank.gold(), bank.gold(2048)) == ("ok", 101, 101)


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("work", ["changed", "flushed", "explicit", "setting", "nested turn"])
def test_an_adapter_loses_no_work_from_before_the_lock(bank, rival, work):
    with (
        Session(bank.engine) as session,
        bank.locks.hold(7 if work == "nested turn" else None) as outer,
    ):
        if not outer.user:
            outer.release()
        if work == "explicit":
            session.begin()
        mine, other = session.get(Wallet, 1024), session.get(Wallet, 2048)
        if work in ("changed", "flushed"):
            other.gold = 7
        if work == "flushed":
            session.flush()
        if work == "setting":
            session.execute(text("SET LOCAL app.tenant = 'a'"))
        before = session.get_transaction()
        rival()
        with Turn() as turn:
            turn.take(bank.locks, Rule("request"), lambda: 1024)
            assert session.get_transaction() is before
            assert mine.gold == 100
            session.commit()
    assert bank.gold(2048) == (7 if work in ("changed", "flushed") else 0)


def through_wsgi(locks, handler):
    def app(environ, start_response):
        start_response("200 OK", [])
        yield b"first"
        handler()

    setup_testing_defaults(environ := {})
    list(UserLockMiddleware(app, locks, user=lambda _: 1024)(environ, lambda *_: None))


def through_a_flask_stream(locks, handler):
    app = flask.Flask(__name__)
    FlaskUserLock(locks, user=lambda: 1024).init_app(app)
    app.get("/")(lambda: (handler() or b"" for _ in "1"))
    app.test_client().get("/").get_data()


def through_the_pipeline(locks, handler):
    @dataclass
    class Buy: ...

    pipeline = Pipeline([LockBehavior(locks, user=lambda _: 1024)])
    pipeline.handler(Buy)(lambda _: handler())
    pipeline.send(Buy())


def through_celery(locks, handler):
    jobs = celery.Celery(broker="memory://", set_as_current=False, fixups=[])
    options = {"base": UserLockTask, "locks": locks, "user": "user", "shared": False}

    @jobs.task(name="buy", **options)
    def buy(user):
        handler()

    buy.apply([1024]).get()


def through_grpc(locks, handler):
    method = grpc.unary_unary_rpc_method_handler(lambda *_: handler() or b"")
    with grpc_server(UserLockInterceptor(locks, user=lambda *_: 1024), Buy=method) as port:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            channel.unary_unary("/Shop/Buy")(b"", timeout=PATIENCE)


@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    "through",
    [through_wsgi, through_a_flask_stream, through_the_pipeline, through_celery, through_grpc],
)
def test_every_adapter_is_covered(bank, rival, through):
    through(bank.locks, bank.credit)
    with pytest.raises(grpc.RpcError if through is through_grpc else LockLost):
        through(bank.locks, lambda: bank.credit(reached=lambda p: "write" in p and rival()))
    assert bank.gold() == 101


@pytest.mark.only("postgresql")
def test_a_reload_inside_unchecked_exempts_no_later_write(bank, rival):
    with bank.locks.hold(1024), Session(bank.engine) as session:
        with bank.locks.unchecked():
            session.add(audit := Wallet(id=7, gold=0))
            session.commit()
            assert audit.id == 7
        wallet = session.get(Wallet, 1024)
        rival()
        wallet.gold += 1
        with pytest.raises(LockLost):
            session.commit()


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("kind", ["another engine", "joined", "streaming", "the driver's own"])
def test_an_adapter_leaves_these_transactions_open(bank, db, kind):
    engine = new_engine(db.url) if kind == "another engine" else bank.engine
    with engine.connect() as outer:
        outer.begin()
        with Session(binds={Wallet: outer if kind == "joined" else engine}) as session:
            if kind == "the driver's own":
                session.connection(bind_arguments={"mapper": Wallet})
            else:
                size = 1 if kind == "streaming" else None
                session.scalars(select(Wallet).execution_options(yield_per=size))
            with Turn() as turn:
                turn.take(bank.locks, Rule("request"), lambda: 1024)
                assert session.in_transaction()
    engine.dispose()


def test_a_second_engine_for_the_same_database_is_reported_once(tmp_path, caplog):
    given, second, unrelated = (create_engine(f"sqlite:///{tmp_path}/{n}.db") for n in "aab")
    Database(given)
    for engine in (given, given.execution_options(a=1), unrelated, second, second):
        with engine.begin() as connection:
            connection.execute(text("SELECT 1"))
        engine.dispose()
        assert caplog.text.count("its commits are not checked") == (engine is second)


@pytest.mark.only("sqlite")
def test_an_engine_that_only_the_apps_context_knows(bank, connect):
    """As with Flask-SQLAlchemy. The answer is kept after Flask has left that context."""
    app, runs = flask.Flask(__name__), []
    app.extensions["engine"] = bank.engine
    database = Database(lambda _: flask.current_app.extensions["engine"])
    locks = connect("memory://", region="KR", database=database)
    FlaskUserLock(locks, user=lambda: 1024, once=True).init_app(app)

    @app.post("/")
    def buy():
        with bank.engine.begin() as connection:
            runs.append(connection.execute(SET_GOLD))
        return "bought"

    answers = [app.test_client().post("/", headers={"Idempotency-Key": "a"}) for _ in range(2)]
    assert ([each.text for each in answers], len(runs)) == (["bought"] * 2, 1)
