"""What a repeat gets, for each way in which the first request can end, at every entry point."""

from contextlib import ExitStack

import pytest
from sqlalchemy import text

from tests.support import doors, until_queued
from tests.support.actors import Task
from tests.support.doors import DOORS, HandlerFailed
from userlock import AnswerLost, KeyReused, LockBusy, LockLost, LockUsageError
from userlock.testing import held_by_other, rival_commit

DATABASES = ["postgresql", "postgresql-rr", "mysql-rc", "mysql-rr", "sqlite"]
# The decision is the same on every database, so all of them meet one door, and one meets all doors.
pytestmark = pytest.mark.parametrize(
    ("set_up", "framework", "door"),
    [
        (set_up, framework, door)
        for framework, some in DOORS.items()
        for door in some
        for set_up in (DATABASES if door is doors.guard else DATABASES[:1])
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
FAILED = (HandlerFailed, ZeroDivisionError)


@pytest.fixture
def shop(open_bank, framework, door, events):
    """Opens the door to a handler, which by default adds one gold."""
    settings = {"user": doors.user_of_request} if framework == "django" else {}
    bank = open_bank(on_event=events.append, **settings)

    class Shop:
        locks, credit, gold, leave_thread = bank.locks, bank.credit, bank.gold, bank.leave_thread
        calls = 0

        def buy(self, item):
            bank.credit()
            return {"item": item, "gold": bank.gold()}

        def open(self, handler=None, **options):
            def counted(item):
                self.calls += 1
                return (handler or self.buy)(item)

            return stack.enter_context(door(bank.locks, counted, **options))

    with ExitStack() as stack:
        yield Shop()


def test_a_repeat_gets_the_first_answer(shop, events):
    send = shop.open()
    assert send("k") == send("k") == send("k") == {"item": "sword", "gold": 1}
    replays = [str(event.user) for event in events if event.kind == "replayed"]
    assert (shop.calls, shop.gold(), replays) == (1, 1, ["KR:1024"] * 2)


def test_another_key_another_user_or_no_key_runs(shop):
    send = shop.open()
    answers = [send("k"), send("K"), send("k", user=2048), send(None), send(None), send("k")]
    assert [each["gold"] for each in answers] == [1, 2, 3, 4, 5, 1]


def test_the_answer_of_a_request_that_wrote_nothing_is_kept_too(shop):
    send = shop.open(lambda item: {"gold": shop.gold()})
    first = send("k")
    shop.credit()
    assert (send("k"), shop.calls) == (first, 1)


def test_a_handler_that_commits_several_times_is_one_run(shop):
    send = shop.open(lambda item: [shop.buy(item)["gold"] for _ in range(3)])
    assert send("k") == send("k") == [1, 2, 3]


def test_after_a_failure_without_a_commit_the_repeat_runs(shop):
    def fail_at_first(item):
        shop.credit(reached=lambda point: "commit" in point and 1 / (shop.calls - 1))
        return "bought"

    send = shop.open(fail_at_first)
    with pytest.raises(FAILED):
        send("k")
    assert (send("k", "shield"), send("k", "shield"), shop.gold()) == ("bought", "bought", 1)


def test_a_refused_run_keeps_nothing_also_if_its_handler_answers(shop):
    def buy(item):
        try:
            return shop.buy(item)["gold"]
        except LockLost:
            return "try again"

    send = shop.open(buy)
    with rival_commit(shop.locks, 1024):
        assert send("k") == "try again"
    assert (send("k"), send("k")) == (1, 1)


@pytest.mark.parametrize("how", ["raises", "is too large"])
def test_after_a_commit_without_an_answer_the_repeat_does_not_run(shop, caplog, how):
    send = shop.open(lambda item: shop.buy(item) and (1 / 0 if how == "raises" else "x" * 2**20))
    if how == "raises":
        with pytest.raises(FAILED):
            send("k")
    else:
        assert len(send("k")) == 2**20
        assert "is not kept" in caplog.text
    with pytest.raises(AnswerLost) as caught:
        send("k")
    assert (shop.calls, shop.gold(), isinstance(caught.value, LockBusy)) == (1, 1, False)


def test_recover_runs_under_the_lock_in_its_place_and_is_kept(shop):
    def recover(item):
        shop.credit(2048)
        return [item, shop.locks.require(1024).locked]

    send = shop.open(lambda item: shop.buy(item) and 1 / 0, recover=recover)
    with pytest.raises(FAILED):
        send("k")
    assert send("k") == send("k") == ["sword", True]
    assert (shop.calls, shop.gold(), shop.gold(2048)) == (1, 1, 1)


def test_another_payload_is_refused_until_the_key_has_expired(shop, db):
    send = shop.open()
    send("k")
    with pytest.raises(KeyReused):
        send("k", "shield")
    db.sql("UPDATE userlock_receipts SET expires_at = expires_at - 86402")
    assert send("k", "shield") == send("k", "shield") == {"item": "shield", "gold": 2}


def test_a_repeat_that_arrives_early_waits_and_then_gets_the_answer(shop):
    def request():
        try:
            return send("k")
        finally:
            shop.leave_thread()

    send = shop.open()
    with held_by_other(shop.locks, 1024):
        requests = [Task(request) for _ in range(3)]
        until_queued(shop.locks, 3)
    assert [each.result()["gold"] for each in requests] == [1, 1, 1]


def test_a_bad_or_missing_key_is_refused(shop):
    send = shop.open(required=True)
    for key in (None, "", "k" * 256):
        with pytest.raises(LockUsageError):
            send(key)
    assert (shop.calls, send("k" * 255)["gold"]) == (0, 1)


def test_an_answer_that_can_no_longer_be_read_is_lost(shop, db, door, caplog):
    if door is doors.grpc_method:
        pytest.skip("gRPC sends the kept bytes as they are")
    send = shop.open()
    send("k")
    with db.admin.begin() as connection:
        connection.execute(text("UPDATE userlock_receipts SET answer = :a"), {"a": b"t?"})
    with pytest.raises(AnswerLost):
        send("k")
    assert (shop.calls, "can't be read" in caplog.text) == (1, True)
