"""Once never gives a wrong answer, and never runs a handler again that has returned."""

import functools
import gc
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import ModuleType

import pytest
from sqlalchemy.orm import Session

from tests.support.actors import Task
from tests.support.banks import Wallet
from userlock import AnswerLost, KeyReused, LockLost, LockUsageError, Once
from userlock._sql.run_receipts import RunReceipts
from userlock.testing import lose, rival_commit

ONE = pytest.mark.only("sqlite", "sqlalchemy")
EACH = pytest.mark.only("postgresql", "mysql-rr", "sqlite")
ADD_ONE = "UPDATE wallets SET gold = gold + 1 WHERE id = 1024"


@dataclass(frozen=True)
class Order:
    item: str
    price: Decimal = Decimal(30)
    sent_at: float = field(default=0, compare=False)


def guard(bank, label=None, **options):
    return bank.locks.guard(user=lambda *_, **__: 1024, once=Once("key", **options), label=label)


def keyed(bank, handler, **options):
    return guard(bank, "buy", **options)(lambda key: handler())


def kinds(events):
    return [each.kind for each in events if each.kind not in ("acquired", "released")]


@EACH
def test_a_replay_equals_the_first_answer(bank):
    answer = {1: "sword", "at": datetime.now(UTC), "orders": (Order("김"), {b"\xff"})}
    buy = keyed(bank, lambda: bank.credit() or answer)
    assert (buy("k"), buy("k"), bank.gold()) == (answer, answer, 1)


@EACH
def test_a_handler_that_has_returned_does_not_run_again(bank, events):
    charges = []
    buy = keyed(bank, lambda: charges.append(1) or object())
    buy("k")
    with pytest.raises(AnswerLost):
        buy("k")
    assert (charges, kinds(events)) == ([1], ["answer_not_stored", "answer_lost"])


@pytest.mark.only("dbapi")
def test_also_if_it_leaves_open_a_transaction_that_has_read(bank):
    connection, calls = bank.database.connect(), []

    def look():
        (cursor := connection.cursor()).execute("SELECT gold FROM wallets")
        calls.append(cursor.fetchall())

    buy = keyed(bank, look)
    buy("k")
    connection.close()
    assert (buy("k"), len(calls)) == (None, 1)


@ONE
@pytest.mark.parametrize("ending", ["finished", "closed", "raised"])
def test_a_stream_has_returned_when_it_ends_without_an_error(bank, ending):
    @guard(bank)
    def stream(key):
        yield 1
        yield 1 / (ending != "raised")

    with suppress(ZeroDivisionError):
        first = stream("k")
        (next(first), first.close()) if ending == "closed" else list(first)
    if ending == "finished":
        with pytest.raises(AnswerLost):
            next(stream("k"))
    else:
        assert next(stream("k")) == 1


@EACH
def test_a_repeat_must_ask_for_the_same_thing(bank, events):
    order = guard(bank)(lambda item, key: f"one {item}")
    assert order("sword", 7) == order(key="7", item="sword") == "one sword"
    with pytest.raises(KeyReused, match="'item'"):
        order("shield", 7)
    assert kinds(events) == ["replayed", "key_reused"]


@ONE
def test_which_arguments_are_compared(bank):
    def buy(key, order=None, *more, count=1, **options):
        return "bought"

    buy, keys = guard(bank)(buy), iter(range(100))
    cyclic = []
    cyclic.append(cyclic)

    def is_same(first, second):
        key = next(keys)
        buy(key, *first[:-1], **first[-1])
        with suppress(KeyReused):
            return buy(key, *second[:-1], **second[-1]) == "bought"
        return False

    for first, second, expected in [
        ([Order("a", sent_at=1), {}], [Order("a", sent_at=2), {}], True),
        ([Order("a"), {}], [Order("b"), {}], False),
        ([[7], {}], [("7",), {}], True),
        ([{}], [{"count": 1}], True),
        ([{}], [{"count": 2}], False),
        ([None, 1, {}], [None, 2, {}], False),
        ([{"a": 1}], [{"a": 2}], False),
        ([{}], [{"a": 2}], False),
        ([Wallet(id=1), {}], [Wallet(id=2), {}], True),
        ([iter("a"), {}], [iter("b"), {}], True),
        ([cyclic, {}], [[1], {}], True),
        (["a" * 10**6, {}], ["a" * 10**6 + "b", {}], False),
    ]:
        assert is_same(first, second) == expected, (first, second)


@ONE
def test_a_release_may_add_a_parameter_or_change_a_default(bank):
    assert guard(bank, "buy")(lambda key, price=30, old=1: price)("k", old=2) == 30
    assert guard(bank, "buy")(lambda key, price=40, new=1: price)("k", new=2) == 30


@ONE
@pytest.mark.parametrize("fails", [False, True])
def test_an_argument_that_the_handler_changes_is_not_compared(bank, fails):
    @guard(bank, recover=lambda key, item, log: "bought")
    def buy(key, item, log):
        bank.credit()
        log.append(item)
        return 1 / 0 if fails else "bought"

    with suppress(ZeroDivisionError):
        buy("k", "sword", log := [])
    assert buy("k", "sword", log) == "bought"
    with pytest.raises(KeyReused):
        buy("k", "shield", [])


@ONE
def test_with_payload_false_nothing_is_compared(bank):
    webhook = guard(bank, payload=False)(lambda key, attempt: attempt)
    assert (webhook("k", 1), webhook("k", 2)) == (1, 1)


@ONE
def test_subclasses_that_inherit_one_handler_are_told_apart(bank, db):
    class Shop:
        @guard(bank)
        def buy(self, key):
            return bank.credit() or type(self).__name__

    class Armory(Shop): ...

    class Tavern(Shop): ...

    answers = [each().buy("k") for each in (Armory, Tavern, Shop) * 2]
    assert (answers, bank.gold()) == (["Armory", "Tavern", "Shop"] * 2, 3)
    # The receipt under the plain label has expired, and the others still count.
    db.sql("UPDATE userlock_receipts SET expires_at = 0 WHERE CAST(answer AS TEXT) = 't\"Armory\"'")
    assert (Tavern().buy("k"), bank.gold()) == ("Tavern", 3)


@ONE
@pytest.mark.parametrize(
    "made_of", ["a constant", "an object", "a partial", "a class", "a wrapper"]
)
def test_a_factorys_handlers_never_share_an_answer(bank, made_of):
    class Base:
        @guard(bank)
        def sell(self, key):
            return self.what

    def sell(key): ...

    def make(what):
        if made_of == "a class":
            return type("Shop", (Base,), {"what": what})().sell
        if made_of == "a wrapper":
            return guard(bank)(functools.wraps(sell)(lambda key: what))
        if made_of == "a partial":
            return guard(bank)(functools.partial(lambda what, key: what, what))
        kept = what if made_of == "a constant" else type("Box", (), {"what": what})()
        return guard(bank)(lambda key: getattr(kept, "what", kept))

    sword, shield = make("sword"), make("shield")
    assert (sword("k"), sword("k"), shield("other")) == ("sword", "sword", "shield")
    with pytest.raises(LockUsageError, match="label="):
        shield("k")


@ONE
@pytest.mark.parametrize("kind", ["functions", "subclasses"])
def test_a_worker_knows_a_local_handler_that_only_another_has_called(open_bank, kind):
    def start_worker():
        bank = open_bank()

        def swords():
            return guard(bank)(lambda key: "sword")

        def shields():
            return guard(bank)(lambda key: "shield")

        class Shop:
            @guard(bank)
            def sell(self, key):
                return self.what

        class Swords(Shop):
            what = "sword"

        class Shields(Shop):
            what = "shield"

        return (swords(), shields()) if kind == "functions" else (Swords().sell, Shields().sell)

    first, second = start_worker(), start_worker()
    assert (first[0]("k"), second[1]("k")) == ("sword", "shield")


@ONE
def test_a_guard_that_each_request_makes_anew_is_one_handler(bank):
    def request(key):
        context = object()
        return guard(bank)(lambda key: bank.credit() or (context and "bought"))(key)

    gc.disable()
    try:
        assert (request("k"), request("k"), bank.gold()) == ("bought", "bought", 1)
    finally:
        gc.enable()


@ONE
def test_handlers_with_one_label_share_their_keys(bank):
    first, second = (guard(bank, "buy")(lambda key, _=each: _) for each in "ab")
    assert (first("k"), second("k")) == ("a", "a")


@ONE
def test_a_handler_that_has_moved_finds_its_receipts(open_bank):
    answers = []
    for name in ("old_shop", "new_shop"):
        exec("def buy(key): return __name__", vars(module := ModuleType(name)))
        answers.append(guard(open_bank())(module.buy)("k"))
    assert answers == ["old_shop"] * 2


@EACH
def test_an_answer_that_says_try_again_counts_only_beside_a_commit(bank):
    answers = iter(["later", "later, but paid", "never given"])

    def handler():
        if "paid" in (answer := next(answers)):
            bank.credit()
        return answer

    buy = keyed(bank, handler, retry_if=lambda answer: "later" in answer)
    assert [buy("k") for _ in range(3)] == ["later", *["later, but paid"] * 2]


@ONE
def test_if_retry_if_raises_the_answer_is_stored(bank, caplog):
    buy = keyed(bank, iter("ab").__next__, retry_if=lambda answer: 1 / 0)
    assert (buy("k"), buy("k"), "retry_if" in caplog.text) == ("a", "a", True)


@EACH
def test_a_claim_stops_the_repeat_of_a_run_that_failed(bank):
    charges = []
    buy = keyed(bank, lambda: charges.append(1) or 1 / 0, claim_first=True)
    for error in (ZeroDivisionError, AnswerLost):
        with pytest.raises(error):
            buy("k")
    recovered = keyed(bank, list, claim_first=True, recover=lambda key: "recovered")
    assert (recovered("k"), buy("k"), charges) == ("recovered", "recovered", [1])


@pytest.mark.only("sqlalchemy", "django", "peewee")
def test_a_claim_outlasts_the_rollback_of_the_callers_transaction(bank):
    buy = keyed(bank, lambda: t.sql(ADD_ONE) or "bought", claim_first=True)
    with suppress(ZeroDivisionError), bank.transaction() as t:
        t.load(2048)
        raise ZeroDivisionError(buy("lost"))
    with bank.transaction() as t:
        assert buy("kept") == "bought"
    assert (buy("kept"), bank.gold()) == ("bought", 1)
    with pytest.raises(AnswerLost):
        buy("lost")


@pytest.mark.only("postgresql", "mysql-rr", "sqlite", "sqlalchemy", "django", "peewee")
def test_a_claim_beside_a_transaction_that_has_written(bank, db):
    buy = keyed(bank, lambda: "bought", claim_first=True)
    with bank.transaction() as t:
        t.sql(ADD_ONE)
        if db.name == "sqlite":
            with pytest.raises(LockUsageError, match="claim_first"):
                buy("k")
        else:
            buy("k")
            assert len(db.sql("SELECT * FROM userlock_receipts")) > 0
    assert (buy("k"), bank.gold()) == ("bought", 1)


@pytest.mark.only("postgresql", "mysql-rr", "sqlite", "sqlalchemy", "django")
@pytest.mark.parametrize(
    "work", ["none", "refused", "rolled back later", "committed later", "committed"]
)
def test_a_claim_is_deleted_only_once_its_run_has_ended_uncommitted(bank, db, work):
    calls = []

    def handler():
        calls.append(1)
        if len(calls) == 1 and work != "none":
            with suppress(LockLost):
                t.sql(ADD_ONE) if "later" in work else bank.credit()
        return "later"

    buy = keyed(bank, handler, claim_first=True, retry_if=bool)
    if "later" in work:
        with suppress(ZeroDivisionError), bank.transaction() as t:
            buy("k")
            assert len(db.sql("SELECT * FROM userlock_receipts")) > 0
            assert 1 / ("committed" in work)
    elif work == "refused":
        with rival_commit(bank.locks, 1024):
            buy("k")
    else:
        buy("k")
    assert (buy("k"), len(calls)) == ("later", 1 if "committed" in work else 2)


@ONE
def test_recover_never_deletes_a_claim(bank):
    options = {"claim_first": True, "retry_if": bool}
    with pytest.raises(ZeroDivisionError):
        keyed(bank, lambda: 1 / 0, **options)("k")
    buy = keyed(bank, lambda: pytest.fail("it ran"), recover=lambda key: "later", **options)
    assert (buy("k"), buy("k")) == ("later", "later")


@pytest.mark.only("postgresql", "mysql-rr", "sqlite", "sqlalchemy")
def test_a_run_that_loses_the_claim_does_not_run(bank, monkeypatch):
    claim, calls = RunReceipts.claim, []
    buy = keyed(bank, lambda: calls.append(1) or 1 / 0, claim_first=True)

    def overtaken(receipts):
        monkeypatch.undo()
        lose(bank.locks, 1024)
        with pytest.raises(ZeroDivisionError):
            Task(buy, "k").result()
        return claim(receipts)

    monkeypatch.setattr(RunReceipts, "claim", overtaken)
    with pytest.raises(AnswerLost):
        buy("k")
    assert calls == [1]


@pytest.mark.only("postgresql", "sqlalchemy")
def test_a_connection_that_has_only_read_does_not_swallow_the_answer(bank):
    calls = []
    for _ in range(2):
        with Session(bank.engine) as session, bank.engine.connect() as connection:
            reads = lambda: [session.get(Wallet, 1), connection.exec_driver_sql("SELECT 1").all()]  # noqa: E731
            keyed(bank, lambda: calls.append(reads()))("k")  # noqa: B023
    assert len(calls) == 1


@EACH
def test_support_can_look_up_a_key(bank, connect):
    keyed(bank, bank.credit, keep=600)("a")
    with pytest.raises(ZeroDivisionError):
        keyed(bank, lambda: bank.credit() or 1 / 0)(7)
    found = [bank.locks.receipt(1024, key, label="buy") for key in ("a", "7", "unused")]
    assert [each and each.state for each in found] == ["answered", "unanswered", None]
    assert abs(found[0].expires_at - datetime.now(UTC) - timedelta(0, 600)) < timedelta(0, 30)
    assert [bank.locks.receipt(1024, "a"), bank.locks.receipt(2048, "a", "buy")] == [None, None]
    with pytest.raises(LockUsageError, match="database="):
        connect("memory://").receipt(("KR", 1), "a")
