"""A stream that ends early, while the ORM has changes that it has not flushed."""

import gc

import pytest
from sqlalchemy.orm import Session
from werkzeug.test import create_environ

from tests.support.banks import Wallet
from userlock.integrations.wsgi import UserLockMiddleware

pytestmark = pytest.mark.only("sqlite", "sqlalchemy")


def send(app):
    statuses = []
    environ = create_environ(method="POST", headers={"Idempotency-Key": "k"})
    return app(environ, lambda status, _: statuses.append(status)), statuses


@pytest.mark.parametrize("ending", ["the client leaves", "the body raises"])
def test_a_later_flush_carries_the_receipt(bank, ending):
    def view(environ, start_response):
        start_response("200 OK", [])
        yield b"first"
        session.get(Wallet, 1024).gold += 1
        yield b"second"
        raise ConnectionError

    app = UserLockMiddleware(view, bank.locks, user=lambda _: 1024, once=True)
    with Session(bank.engine) as session:
        body, _ = send(app)
        assert [next(body), next(body)] == [b"first", b"second"]
        if ending == "the body raises":
            with pytest.raises(ConnectionError):
                next(body)
        body.close()
        session.commit()
    assert (send(app)[1], bank.gold()) == (["409 Conflict"], 1)


@pytest.mark.parametrize("door", ["wsgi", "guard"])
def test_a_collected_stream_leaves_another_requests_session_alone(bank, db, door):
    def view(environ, start_response):
        start_response("200 OK", [])
        yield from [b"first", b"second"]

    if door == "wsgi":
        app = UserLockMiddleware(view, bank.locks, user=lambda _: 1024, once=True)
    else:
        app = bank.locks.guard(view, user=lambda *_: 1024, once=lambda *_: "k")
    cycle = [send(app)[0]]
    cycle.append(cycle)
    next(cycle[0])
    with Session(bank.engine) as session:
        session.get(Wallet, 2048).gold += 1
        del cycle
        gc.collect()
        session.commit()
    assert db.sql("SELECT count(*) FROM userlock_receipts") == [(0,)]
