"""A message waits for an earlier one's commit, even if the same thread serves both."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from celery import Celery
from celery.app.trace import build_tracer
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from tests.support import USER, is_free
from userlock import Once, locking
from userlock.integrations.celery import UserLockTask
from userlock.integrations.grpc import UserLockInterceptor
from userlock.integrations.sqlalchemy import Database
from userlock.pipeline import LockBehavior, Pipeline


@pytest.fixture
def session(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    with Session(engine) as session:
        session.execute(text("CREATE TABLE items (name TEXT)"))
        session.commit()
        yield session
    engine.dispose()


def write(session):
    session.execute(text("INSERT INTO items VALUES ('sword')"))
    return b"ran"


def pipeline_for(locks, handler, *before, **options):
    lock = LockBehavior(locks, user=lambda _: USER, on_refusal=lambda *_: b"refused", **options)
    pipeline = Pipeline([*before, lock])
    pipeline.handler(str)(lambda command: handler())
    return pipeline


@contextmanager
def through_a_pipeline(locks, handler):
    pipeline = pipeline_for(locks, handler)
    yield lambda: pipeline.send("buy") == b"ran"


@contextmanager
def through_a_behavior(locks, handler):
    lock = LockBehavior(locks, user=lambda _: USER, on_refusal=lambda *_: b"refused")
    yield lambda: lock("buy", lambda command: handler()) == b"ran"


@contextmanager
def through_celery(locks, handler):
    app = Celery(broker="memory://", set_as_current=False)
    settings = {"locks": locks, "user": lambda: USER, "max_requeues": 0, "shared": False}

    @app.task(base=UserLockTask, **settings)
    def task():
        return handler()

    trace = build_tracer(task.name, app.tasks[task.name], app=app)
    yield lambda: trace("id", [], {}, {"id": "id"}).retval == b"ran"


@contextmanager
def through_grpc(locks, handler):
    method = grpc.unary_unary_rpc_method_handler(lambda *_: handler())
    with ThreadPoolExecutor(1) as pool:
        handlers = [grpc.method_handlers_generic_handler("Shop", {"Buy": method})]
        server = grpc.server(pool, handlers, [UserLockInterceptor(locks, user=lambda *_: USER)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            with grpc.insecure_channel(address) as channel:
                call = channel.unary_unary("/Shop/Buy")
                yield lambda: call.future(b"").code() is grpc.StatusCode.OK
        finally:
            server.stop(None).wait()


@pytest.mark.parametrize(
    "through", [through_a_pipeline, through_a_behavior, through_celery, through_grpc]
)
def test_a_message_does_not_run_before_the_last_ones_commit(through, locks, session):
    with through(locks, lambda: write(session)) as has_run:
        assert [has_run(), has_run()] == [True, False]
        session.commit()
        assert has_run()
        session.commit()


def test_commands_that_are_sent_inside_one_transaction_run(locks, session):
    pipeline = pipeline_for(locks, lambda: write(session))
    with session.begin():
        assert [pipeline.send("buy"), pipeline.send("buy")] == [b"ran", b"ran"]
        assert not is_free(locks)
    assert is_free(locks)


def test_a_command_that_a_behavior_sends_is_part_of_its_request(locks, session):
    def send_another_first(command, call_next):
        return [command == "buy" and pipeline.send("log in"), call_next(command)]

    pipeline = pipeline_for(locks, lambda: write(session), send_another_first)
    assert pipeline.send("buy") == [[False, b"ran"], b"ran"]
    session.commit()


def test_a_packet_that_says_try_again_is_not_replayed(connect, server, session):
    database, replies = Database(session.bind), iter(["try again", "bought", "bought twice"])
    database.create_tables()
    once = Once(lambda command: command, retry_if=lambda reply: reply == "try again")
    locks = connect(server.url, database=database)
    pipeline = pipeline_for(locks, lambda: next(replies), rules={"*": locking(once=once)})
    assert [pipeline.send("key") for _ in range(3)] == ["try again", "bought", "bought"]
