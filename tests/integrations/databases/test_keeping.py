"""What was written under the lock is committed before the next request enters."""

import contextvars
import threading
from contextlib import suppress

import pytest

from tests.support import PATIENCE, SHORT_LEASE, is_free, until, until_queued
from tests.support.actors import Holder, Task, visit
from userlock import LockLost, LockTimeout
from userlock.adapter import Rule, Turn
from userlock.testing import lose

EACH = pytest.mark.only(
    "postgresql", "mysql-rr", "sqlite", "sqlalchemy", "django", "peewee", "pymysql"
)
ONE = pytest.mark.only("postgresql", "sqlalchemy", "django")
ADD_ONE = "UPDATE wallets SET gold = gold + 1 WHERE id = 1024"


def is_held(locks, user=1024):
    return bool(locks.inspect(user).holders)


def add_row(t, number):
    t.sql(f"INSERT INTO wallets VALUES ({number}, 0)")


@EACH
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_user_is_kept_until_the_transaction_ends(bank, locks, events, ending):
    def next_request():
        try:
            with locks.hold(1024):
                return bank.gold()
        finally:
            bank.leave_thread()

    with suppress(ZeroDivisionError), bank.transaction() as t:
        with locks.hold(1024) as lease:
            t.sql(ADD_ONE)
        assert (lease.locked, locks.current(), len(events)) == (False, None, 1)
        waiter = Task(next_request)
        until_queued(locks, user=1024)
        assert 1 / (ending == "commit")
    assert (waiter.result(), lease.lost) == (int(ending == "commit"), False)
    assert sorted(each.kind for each in events) == ["acquired"] * 2 + ["released"] * 2


@pytest.mark.only(
    "postgresql", "postgresql-rr", "mysql-rr", "sqlalchemy", "django", "peewee", "pymysql"
)
def test_twenty_purchases_whose_commit_comes_after_the_hold(bank, locks, db):
    db.sql("UPDATE wallets SET gold = 100")
    together = threading.Barrier(20)

    def buy():
        try:
            with bank.transaction() as t:
                t.sql("SELECT gold FROM wallets")  # as authentication would, which fixes a snapshot
                together.wait(PATIENCE)
                with locks.hold(1024, wait=PATIENCE):
                    if is_bought := (wallet := t.load(1024)).gold >= 30:
                        wallet.gold -= 30
                        t.save(wallet)
            return is_bought
        finally:
            bank.leave_thread()

    if hasattr(bank, "engine"):
        bank.engine.pool._max_overflow = 20
    assert (sum([each.result() for each in [Task(buy) for _ in range(20)]]), db.gold()) == (3, 10)


@EACH
def test_a_hold_that_has_only_read_or_has_committed_is_not_kept(bank, locks):
    with bank.transaction() as t:
        add_row(t, 7)  # before the hold
        with locks.hold(1024):
            t.load(1024)
        assert not is_held(locks)
    with locks.hold(1024):
        bank.credit()
    assert not is_held(locks)


@ONE
def test_an_explicit_release_keeps_nobody(bank, locks):
    with bank.transaction() as t:
        for is_inside in (True, False):
            with locks.hold(1024) as lease:
                t.sql(ADD_ONE)
                if is_inside:
                    lease.release()
            lease.release()
            assert not is_held(locks)


@ONE
def test_the_same_caller_takes_a_kept_user_again(bank, locks, events):
    with bank.transaction() as t:
        fences = set()
        for _ in range(3):
            with locks.hold(1024, wait=0) as lease:
                t.sql(ADD_ONE)
                fences.add(lease.locked and lease.fence)
        with pytest.raises(LockTimeout):
            Task(contextvars.copy_context().run, visit, locks, 1024, wait=0).result()
        with pytest.raises(LockTimeout):
            contextvars.Context().run(visit, locks, 1024, wait=0)
        assert (len(fences), is_held(locks)) == (1, True)
    assert (bank.gold(), [each.kind for each in events][-1], is_held(locks)) == (
        3,
        "released",
        False,
    )


@ONE
def test_a_new_request_waits_unless_it_shares_the_transaction(bank, locks):
    with bank.transaction() as t:
        with locks.hold(1024):
            t.sql(ADD_ONE)
        with Turn(is_new_request=True) as turn, pytest.raises(LockTimeout):
            turn.take(locks, Rule("next"), lambda: 1024, within=0)
        with Turn(is_new_request=True) as turn:
            t.load(2048)  # as in a test suite that shares one transaction with its requests
            turn.take(locks, Rule("next"), lambda: 1024, within=0)


@ONE
def test_for_a_wider_scope_it_releases_and_takes_again(bank, locks, caplog):
    with bank.transaction() as t:
        with locks.hold(1024, resources={"mail"}):
            t.sql(ADD_ONE)
        with locks.hold(1024, wait=0):
            assert [each.resources for each in locks.inspect(1024).holders] == [None]
    assert (bank.gold(), "was released before" in caplog.text) == (1, True)


@ONE
@pytest.mark.parametrize("limit", [{"lease": SHORT_LEASE}, {"max_hold": 2}])
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_transaction_that_nobody_ends_keeps_its_user_only_so_long(
    bank, locks, rival, caplog, monkeypatch, limit, has_rival
):
    # The keeping ends a few margins before max_hold, and those of a short lease are milliseconds.
    if "max_hold" in limit:
        monkeypatch.setattr("userlock._leases.keeping.margin", lambda _: 0.25)
    is_refused = has_rival and locks.database is not None
    with suppress(*[LockLost] * is_refused), bank.transaction() as t:
        with locks.hold(1024, **limit) as lease:
            t.sql(ADD_ONE)
        until(lambda: is_free(locks, 1024) and "stayed open for too long" in caplog.text)
        assert not lease.lost
        if has_rival:
            rival(wallet=2048)
    assert bank.gold() == int(not is_refused)


@ONE
def test_taking_a_user_again_never_renews_its_version(bank, rival):
    with pytest.raises(LockLost), bank.transaction() as t:
        with bank.locks.hold(1024) as lease:
            t.sql(ADD_ONE)
        lose(bank.locks, 1024)
        assert lease.lost
        rival(wallet=2048)
        with bank.locks.hold(1024):
            t.sql(ADD_ONE)
    assert bank.gold() == 0


@ONE
def test_a_transaction_keeps_its_last_hundred_users(bank, locks, caplog):
    with bank.transaction() as t:
        for user in range(130):
            with locks.hold(user):
                add_row(t, user)
        assert [user for user in range(130) if is_held(locks, user)] == [*range(30, 130)]
    assert caplog.text.count("at most 100 users") == 1
    assert not any(is_held(locks, user) for user in range(130))


@ONE
def test_two_transactions_that_take_users_in_opposite_order(bank, locks):
    together = threading.Barrier(2)

    def trade(users, rows):
        try:
            with bank.transaction() as t:
                for user, row in zip(users, rows, strict=True):
                    with locks.hold(user, wait=PATIENCE):
                        add_row(t, row)
                    if user == users[0]:
                        together.wait(PATIENCE)
        except LockLost:
            return "refused"
        finally:
            bank.leave_thread()
        return "ok"

    tasks = [Task(trade, (1, 2), (1, 2)), Task(trade, (2, 1), (3, 4))]
    # The second gave up its first user, for whom the first transaction then committed.
    assert [each.result() for each in tasks] == ["ok", "refused" if locks.database else "ok"]


@ONE
def test_a_wait_in_order_gives_up_nobody(bank, locks):
    with bank.transaction() as t, Holder(locks, 2048):
        with locks.hold(1024):
            t.sql(ADD_ONE)
        with pytest.raises(LockTimeout):
            visit(locks, 2048, wait=0.05)
        assert is_held(locks)


@ONE
def test_a_kept_user_is_renewed_when_taken_again(bank, locks):
    with bank.transaction() as t:
        with locks.hold(1024, lease=SHORT_LEASE):
            t.sql(ADD_ONE)
        with locks.hold(1024, lease=SHORT_LEASE) as lease:
            first_end = lease._acquisition.valid_until
            until(lambda: lease._acquisition.valid_until > first_end + SHORT_LEASE)
        assert is_held(locks)


@ONE
def test_a_refused_commit_releases_the_user(bank, rival):
    with pytest.raises(LockLost), bank.transaction() as t:
        with bank.locks.hold(1024):
            t.sql(ADD_ONE)
        rival(wallet=2048)
    assert not is_held(bank.locks)


@ONE
def test_a_listener_may_write_at_the_release(open_bank):
    def audit(event):
        if event.kind == "released":
            bank.credit(2048)

    bank = open_bank(on_event=audit)
    with bank.transaction() as t, bank.locks.hold(1024):
        t.sql(ADD_ONE)
    assert (bank.gold(), bank.gold(2048)) == (1, 1)


@pytest.mark.only(
    "postgresql-rr", "mysql-rr", "sqlite", "sqlalchemy", "django", "peewee", "pymysql"
)
def test_a_transaction_that_has_only_read_is_restarted(bank, locks, rival):
    with suppress(ZeroDivisionError), bank.transaction() as t:
        t.sql("SELECT count(*) FROM wallets")
        rival()
        with locks.hold(1024):
            assert t.sql("SELECT gold FROM wallets WHERE id = 1024") == [(100,)]
            t.sql(ADD_ONE)
        raise ZeroDivisionError  # and it is still a transaction
    assert bank.gold() == 100


@pytest.mark.only("postgresql-rr", "mysql-rr", "sqlalchemy", "django")
@pytest.mark.parametrize("state", ["a write", "a row lock", "a function", "a savepoint"])
def test_a_transaction_with_state_of_its_own_stays(bank, locks, rival, db, caplog, state):
    function = "pg_advisory_xact_lock(1)" if "postgresql" in db.name else "connection_id()"
    statement = {
        "a write": "INSERT INTO wallets VALUES (7, 0)",
        "a row lock": "SELECT gold FROM wallets WHERE id = 2048 FOR SHARE",
        "a function": f"SELECT {function}",
        "a savepoint": "SAVEPOINT a",
    }[state]
    with suppress(ZeroDivisionError), bank.transaction() as t:
        t.sql("SELECT count(*) FROM wallets")
        t.sql(statement)
        rival()
        with locks.hold(1024):
            assert t.sql("SELECT gold FROM wallets WHERE id = 1024") == [(0,)]
        raise ZeroDivisionError
    assert "snapshot from before the lock" in caplog.text
    assert db.sql("SELECT count(*) FROM wallets") == [(2,)]


@pytest.mark.only("postgresql", "sqlalchemy", "django")
def test_postgresql_is_asked_about_a_write_that_no_text_shows(bank, locks, db):
    db.sql(
        "CREATE OR REPLACE FUNCTION bump() RETURNS int LANGUAGE sql AS '" + ADD_ONE + "; SELECT 1'"
    )
    db.sql("CREATE OR REPLACE VIEW bumping AS SELECT bump()")
    with suppress(ZeroDivisionError), bank.transaction() as t, Holder(locks, 1024):
        t.sql("SELECT * FROM bumping")
        with pytest.raises(LockTimeout):
            visit(locks, 1024, wait=0.05)
        assert t.load(1024).gold == 1
        raise ZeroDivisionError
    assert db.gold() == 0


@ONE
def test_a_restart_never_renews_a_version(bank, rival):
    with pytest.raises(LockLost), bank.locks.hold(1024), bank.transaction() as t:
        t.load(1024)
        rival()
        with Holder(bank.locks, 2048), pytest.raises(LockTimeout):
            visit(bank.locks, 2048, wait=0.05)
        t.sql(ADD_ONE)


@pytest.mark.only("postgresql", "sqlalchemy", "django")
@pytest.mark.parametrize("state", [None, "SET application_name = 'waiter'"])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_waiter_leaves_its_transaction_unless_that_has_state(bank, locks, db, state, ending):
    def request():
        try:
            with suppress(ZeroDivisionError), bank.transaction() as t:
                t.sql(state or "SELECT 1")
                with locks.hold(1024):
                    t.sql(ADD_ONE)
                assert 1 / (ending != "rollback")
        finally:
            bank.leave_thread()

    in_transaction = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction'"
    with Holder(locks, 1024):
        waiter = Task(request)
        until_queued(locks, user=1024)
        until(lambda: db.sql(in_transaction) == [(int(bool(state)),)])
    waiter.result()
    assert db.gold() == int(ending != "rollback")


@ONE
@pytest.mark.parametrize("second", [{"mail"}, None])
def test_a_further_hold_of_the_user_does_not_end_the_keeping(bank, locks, second):
    with bank.transaction() as t:
        with locks.hold(1024, resources={"gold"}):
            t.sql(ADD_ONE)
        visit(locks, 1024, resources=second)
        with pytest.raises(LockTimeout):
            Task(visit, locks, 1024, resources={"gold"}, wait=0).result()
