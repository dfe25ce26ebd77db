"""Once around open transactions, rivals and streams, and what it costs."""

import pickle
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from decimal import Decimal
from uuid import uuid4

import pytest
from sqlalchemy import select, text
from sqlalchemy.orm import Session
from werkzeug import Client

from tests.support.actors import Task
from tests.support.banks import Wallet, new_engine
from tests.support.plain_banks import IS_HERE
from userlock import AnswerLost, KeyReused, LockLost, LockUsageError, Once, locking
from userlock._sql import transaction
from userlock.integrations.sqlalchemy import Database
from userlock.integrations.wsgi import UserLockMiddleware
from userlock.pipeline import LockBehavior, Pipeline
from userlock.testing import lose

ONE = pytest.mark.only("sqlite", "sqlalchemy")


def keyed(locks, handler, label="buy", **options):
    once = Once("key", **options)
    return locks.guard(lambda key: handler(), user=lambda key: 1024, once=once, label=label)


def test_in_an_open_transaction_only_its_commit_keeps_the_answer(bank):
    calls = []

    def add_one():
        calls.append(t.sql("UPDATE wallets SET gold = gold + 1 WHERE id = 1024"))
        return len(calls)

    buy = keyed(bank.locks, add_one)
    with suppress(ZeroDivisionError), bank.transaction() as t:
        assert (buy("k"), buy("k")) == (1, 1)
        raise ZeroDivisionError
    with bank.transaction() as t:
        t.sql("UPDATE wallets SET gold = 7 WHERE id = 2048")
        with suppress(ZeroDivisionError), t.savepoint():
            buy("k")
            raise ZeroDivisionError
    with bank.transaction() as t:
        assert buy("k") == 3
    assert (buy("k"), bank.gold()) == (3, 1)


@pytest.mark.only("sqlalchemy")
@pytest.mark.parametrize("has_read", [False, True])
def test_a_flush_that_comes_after_the_handler_commits_with_the_answer(bank, has_read):
    def open_wallet():
        if has_read:
            session.get(Wallet, 1024)
        session.add(Wallet(id=7, gold=1))
        return str(uuid4())

    buy = keyed(bank.locks, open_wallet)
    with Session(bank.engine) as session:
        never_committed = buy("k")
    with Session(bank.engine) as session:
        committed = buy("k")
        session.commit()
    assert (buy("k"), bank.gold(7)) == (committed, 1) != (never_committed, 1)


@pytest.mark.only("sqlalchemy")
def test_one_connection_is_enough_for_a_session_that_reads_before_and_after(db, framework, connect):
    engine = new_engine(db.url, db.isolation, pool_size=1, max_overflow=0, pool_timeout=1)
    locks = connect("memory://", region="KR", database=Database(engine))

    def add_one():
        wallet = session.get(Wallet, 1024)
        wallet.gold += 1
        session.commit()
        return wallet.gold  # which begins another transaction

    for _ in range(2):
        with Session(engine) as session:
            session.get(Wallet, 2048)
            assert keyed(locks, add_one)("k") == 1
    engine.dispose()


@pytest.mark.parametrize("has_read", [False, True])
def test_two_runs_beside_a_failed_lock_commit_once(bank, has_read):
    def repeat():
        try:
            return buy("k")
        finally:
            bank.leave_thread()

    def handler():
        if not runs:
            runs.append("first")
            if has_read:  # else the versions can't tell, and only the receipt can
                bank.gold()
            lose(bank.locks, 1024)
            assert Task(repeat).result() == 1
        bank.credit()
        return bank.gold()

    buy, runs = keyed(bank.locks, handler), []
    with pytest.raises(LockLost):
        buy("k")
    assert (buy("k"), bank.gold()) == (1, 1)


def test_a_repeat_of_a_run_that_has_committed_and_still_runs_finds_no_answer(bank):
    def repeat():
        with pytest.raises(AnswerLost):
            buy("k")
        bank.leave_thread()

    def handler():
        bank.credit()
        lose(bank.locks, 1024)
        Task(repeat).result()
        return "bought"

    buy = keyed(bank.locks, handler)
    assert (buy("k"), buy("k"), bank.gold()) == ("bought", "bought", 1)


@pytest.mark.only("postgresql", "mysql-rc")
def test_a_receipt_whose_commit_failed_goes_with_the_next_write(bank, monkeypatch):
    check = transaction.check_commit

    def handler():
        with monkeypatch.context() as patch:
            patch.setattr(transaction, "check_commit", lambda d, *a: check(d, *a) or d.roll_back())
            bank.credit()
        bank.credit()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        keyed(bank.locks, handler)("k")
    with pytest.raises(AnswerLost):
        keyed(bank.locks, handler)("k")
    assert bank.gold() == 1


@pytest.mark.only("sqlalchemy", "django", "psycopg", "psycopg2", "sqlite3")
def test_the_cost_in_statements(bank, statements, db):
    if "mysql" in db.name and bank.begins_at_once and IS_HERE["MySQLdb"]:
        pytest.skip("Django uses mysqlclient, which has to be asked whether it is idle")
    buy, counts = keyed(bank.locks, lambda: [bank.credit(), bank.credit()]), []
    plain = bank.locks.guard(lambda _: [bank.credit(), bank.credit()], user=lambda _: 1024)
    for call, key in [(plain, None), (buy, None), (buy, "k"), (buy, "k")]:
        statements.clear()
        call(key)
        counts.append(len(statements))
    assert counts == [5, 5, 8, 1]


@ONE
def test_an_unchecked_write_and_one_after_the_handler_carry_no_receipt(bank):
    def audit_and_fail():
        with bank.locks.unchecked():
            bank.credit(2048)
        raise ZeroDivisionError

    buy = keyed(bank.locks, audit_and_fail)
    for _ in range(2):
        with bank.locks.hold(1024):
            with pytest.raises(ZeroDivisionError):
                buy("k")
            bank.credit()


@ONE
def test_a_key_belongs_to_one_label_so_it_can_be_passed_on(bank):
    deliver = keyed(bank.locks, lambda: bank.credit() or "delivered", "deliver")
    buy = keyed(bank.locks, lambda: [bank.credit(), deliver("k")])
    assert (buy("k"), buy("k"), deliver("k")) == ([None, "delivered"],) * 2 + ("delivered",)
    assert bank.gold() == 2


@ONE
def test_a_marker_that_an_adapter_and_a_guard_both_read_makes_one_run(bank, db):
    @bank.locks.guard(user=lambda _: 1024)
    @locking(once=lambda command: command)
    def buy(command):
        return bank.credit() or bank.gold()

    lock = LockBehavior(bank.locks, user=lambda _: 1024)
    assert (lock(7, buy), lock(7, buy)) == (1, 1)
    assert db.sql("SELECT count(DISTINCT run) FROM userlock_receipts") == [(1,)]


@ONE
@pytest.mark.parametrize("kind", ["generator function", "returns a generator"])
def test_a_stream_commits_once_and_keeps_no_answer(bank, kind):
    def stream(key):
        yield "first"
        yield bank.credit()

    handler = stream if kind == "generator function" else lambda key: stream(key)
    buy = bank.locks.guard(handler, user=lambda key: 1024, once="key")
    assert next(buy("k")) == "first"
    assert list(buy("k")) == ["first", None]
    with pytest.raises(AnswerLost):
        list(buy("k"))
    assert bank.gold() == 1


@ONE
def test_keys_and_payloads_as_people_have_them(bank):
    @dataclass
    class Order:
        items: set
        price: Decimal

    calls, key = [], uuid4()
    once = Once("key", payload="order")
    buy = bank.locks.guard(lambda key, order=None: calls.append(key), user=lambda *_: 1, once=once)
    for each in (7, "7", key, str(key), "김\x00\ud800", "김\x00\ud800"):
        buy(each)
    assert calls == [7, key, "김\x00\ud800"]
    for wrong in (7.0, True, b"k", ("k",), 10**5000):
        with pytest.raises(LockUsageError, match="key"):
            buy(wrong)
    buy("k", Order({"a", "b"}, Decimal(1)))
    buy("k", Order({"b", "a"}, Decimal(1)))
    with pytest.raises(KeyReused):
        buy("k", Order({"a", "b"}, Decimal(2)))
    with pytest.raises(LockUsageError, match="payload"):
        buy("other", object())
    assert len(calls) == 4


@ONE
def test_an_answer_that_is_not_data_needs_a_codec(bank, caplog):
    def buy():
        return bank.credit() or range(1)

    assert keyed(bank.locks, buy)("a") == range(1)
    assert "is not kept" in caplog.text
    with pytest.raises(AnswerLost):
        keyed(bank.locks, buy)("a")
    assert [keyed(bank.locks, buy, codec=pickle)("b") for _ in range(2)] == [range(1)] * 2
    with pytest.raises(AnswerLost):  # and it is never unpickled unasked
        keyed(bank.locks, buy)("b")
    assert bank.gold() == 2


@ONE
def test_a_request_without_a_user_is_never_kept_or_replayed(bank, statements):
    buy = bank.locks.guard(lambda key: uuid4().hex, user=lambda key: None, once="key")
    assert (buy("k") != buy("k"), statements) == (True, [])


@ONE
def test_a_receipt_is_kept_for_as_long_as_it_says(bank, db):
    keyed(bank.locks, bank.credit, keep="600")("k")
    ((left,),) = db.sql("SELECT DISTINCT expires_at - strftime('%s', 'now') FROM userlock_receipts")
    assert (590 < left <= 601, bank.prune()) == (True, 0)


@ONE
def test_a_wrong_set_up(bank, db, connect):
    without = connect("memory://", region="KR")
    for make, words in [
        (lambda: keyed(without, print), "database="),
        (lambda: LockBehavior(without, user=int)(7, locking(once=int)(lambda _: 1)), "database="),
        (lambda: bank.locks.guard(lambda a: 1, user="a", once="b"), "'b' is not"),
        (lambda: bank.locks.guard(lambda a: 1, user="a", once=Once()), "needs a key"),
        (lambda: locking(once=True), "once must be"),
        (lambda: Once("k", codec="json"), "codec"),
        (lambda: Once("k", keep=0), "keep"),
        (lambda: Once("k", required="yes"), "required"),
    ]:
        with pytest.raises(LockUsageError, match=words):
            make()
    db.sql("DROP TABLE userlock_receipts")
    with pytest.raises(LockUsageError, match="create_tables"):
        keyed(bank.locks, print)("k")


ON_POSTGRESQL = pytest.mark.only("postgresql", "sqlalchemy")


@ON_POSTGRESQL
@pytest.mark.parametrize("result", [object, lambda: "x" * 2**21, lambda: 1 / 0])
def test_a_late_flush_gets_its_receipt_also_without_an_answer(bank, result):
    buy = keyed(bank.locks, lambda: session.add(Wallet(id=7, gold=1)) or result())
    with Session(bank.engine) as session:
        with suppress(ZeroDivisionError):
            buy("k")
        session.commit()
        with pytest.raises(AnswerLost):
            buy("k")


@ON_POSTGRESQL
def test_the_answer_goes_with_the_connection_that_has_written(bank):
    def buy():
        writer.execute(text("UPDATE wallets SET gold = gold + 1"))
        return reader.scalar(text("SELECT random()"))

    with bank.engine.connect() as writer, bank.engine.connect() as reader:
        rolled_back = keyed(bank.locks, buy)("k")
        writer.rollback()
        reader.commit()
        committed = keyed(bank.locks, buy)("k")
        writer.commit()
    assert keyed(bank.locks, buy)("k") == committed != rolled_back


@ON_POSTGRESQL
def test_runs_that_only_read_leave_nothing_on_a_session_that_is_used_again(bank):
    def read():
        return session.scalar(select(Wallet.gold).limit(1))

    with Session(bank.engine) as session:
        assert keyed(bank.locks, read)("a") == 0
        with pytest.raises(ZeroDivisionError):
            keyed(bank.locks, lambda: 1 / read())("b")
        keyed(bank.locks, lambda: session.add(Wallet(id=7, gold=1)) or session.commit())("c")
    assert (keyed(bank.locks, list)("a"), keyed(bank.locks, list)("b")) == (0, [])


@ON_POSTGRESQL
@pytest.mark.parametrize("has_setting", [False, True])
def test_a_read_after_the_commit_does_not_lose_the_answer(bank, has_setting):
    def buy():
        connection.execute(text("UPDATE wallets SET gold = gold + 1"))
        connection.commit()
        if has_setting:
            connection.execute(text("SET LOCAL app.tenant = 'a'"))
        return connection.scalar(text("SELECT max(gold) FROM wallets"))

    for _ in range(2):
        with bank.engine.connect() as connection:
            assert keyed(bank.locks, buy)("k") == 1


@ONE
def test_a_repeat_while_the_first_stream_is_unread_does_not_run(bank):
    buy = keyed(bank.locks, lambda: bank.credit() or (each for each in "ab"))
    with bank.locks.hold(1024):
        stream = buy("k")
        with pytest.raises(AnswerLost):
            buy("k")
        assert (list(stream), bank.gold()) == (["a", "b"], 1)


@ONE
def test_handlers_of_the_same_name_never_share_a_key(bank):
    commands = Pipeline([LockBehavior(bank.locks, user=lambda _: 1024)])
    for kind in (int, float):
        commands.handler(kind)(locking(once=int)(lambda command: repr(command)))
    assert [commands.send(each) for each in (5, 5.0, 5)] == ["5", "5.0", "5"]

    for module, expected in (("shop", nullcontext()), ("auction", pytest.raises(LockUsageError))):
        exec("def create(key): ...", names := {"__name__": module})
        with expected:
            bank.locks.guard(names["create"], user="key", once="key")


@ONE
def test_in_a_pipeline_recover_passes_the_later_behaviors(bank):
    def note(command, call_next):
        return ["behavior", call_next(command)]

    commands = Pipeline([LockBehavior(bank.locks, user=lambda _: 1024), note])
    commands.handler(str)(len)
    once = Once(int, recover=lambda command: commands.send("recovered"))
    commands.handler(int)(locking(once=once)(lambda command: bank.credit() or 1 / 0))
    with pytest.raises(ZeroDivisionError):
        commands.send(7)
    assert commands.send(7) == ["behavior", ["behavior", 9]]


@ONE
@pytest.mark.parametrize("through", ["pipeline", "guard"])
def test_handlers_that_share_a_once_each_get_a_receipt(bank, through):
    marker = locking(once=int)
    commands = Pipeline([LockBehavior(bank.locks, user=lambda _: 1024, rules={"*": marker})])
    commands.handler(int)(lambda key: bank.credit())
    guard = bank.locks.guard(marker(lambda key: bank.credit()), user=lambda _: 1024, label="charge")
    charge = commands.send if through == "pipeline" else guard
    commands.handler(float)(lambda key: charge(int(key)))
    commands.send(5.0)
    with suppress(AnswerLost):
        charge(5)
    assert bank.gold() == 1


@ONE
@pytest.mark.parametrize("added", ["before the body", "in the body", "before an error"])
def test_a_flush_that_comes_after_a_wsgi_body_carries_the_receipt(bank, db, added):
    def body():
        yield b"ok"
        if added == "in the body":
            session.add(Wallet(id=7, gold=1))

    def app(environ, start_response):
        if added != "in the body":
            session.add(Wallet(id=7, gold=1))
        if added == "before an error":
            raise ZeroDivisionError
        start_response("200 OK", [])
        return body()

    client = Client(UserLockMiddleware(app, bank.locks, user=lambda _: 1024, once=True))
    with Session(bank.engine) as session:
        with suppress(ZeroDivisionError):
            client.post(headers={"Idempotency-Key": "k"}, buffered=True)
        session.commit()
    assert db.sql("SELECT count(*) FROM userlock_receipts") == [(1,)]
