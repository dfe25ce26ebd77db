"""An interrupt or a timeout at any point of a checked commit never lets a key be applied twice."""

import itertools
import sys
from contextlib import suppress

import gevent
import pytest

from tests.support import is_free, until
from userlock import AnswerLost
from userlock._sql.driver import Driver

ORMS = ("sqlalchemy", "django", "peewee")
OURS = (
    "userlock._sql",
    "userlock.integrations",
    "userlock._leases.units",
    "userlock._leases.keeping",
)


class Alarm(Exception):
    """As a signal handler might raise."""


class Interrupter:
    """Raises at the nth distinct point of userlock's SQL layer where a signal handler could."""

    def __init__(self, seen, error):
        self._seen, self._error, self.fired = seen, error, False

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(OURS):
            stack = [frame]
            while stack[-1].f_back is not None:
                stack.append(stack[-1].f_back)
            point = (event, *[(each.f_code, each.f_lasti) for each in stack[:3]])
            # Python lets nothing escape from a finalizer, or from an abandoned generator.
            if point not in self._seen and not {"__del__", "<genexpr>"} & {
                each.f_code.co_name for each in stack
            }:
                self._seen.add(point)
                self.fired = [f"{each.f_code.co_name}:{each.f_lineno}" for each in stack[:6]]
                raise self._error


def sweep(bank, db, write, error, is_swept):
    """`is_swept` is a list, which has an item while interrupts may come."""
    seen, buy = set(), bank.locks.guard(write, user=lambda key: 1024, once="key", label="buy")
    for key in itertools.count():
        interrupter, caught = Interrupter(seen, error), None
        is_swept[:] = [interrupter]
        try:
            buy(key)
        except error as interruption:
            caught = interruption
        finally:
            sys.setprofile(None)
            is_swept.clear()
        assert bool(interrupter.fired) == (caught is not None), interrupter.fired
        caught = None
        bank.end_request()
        with suppress(AnswerLost):
            buy(key)
        assert db.gold() == key + 1, interrupter.fired
        if not interrupter.fired:
            until(lambda: is_free(bank.locks, 1024))
            break
    assert key > 100


@pytest.mark.only("postgresql", "mysql-rr", "sqlite", *ORMS, "psycopg", "pymysql", "sqlite3")
def test_an_interrupt_from_the_commit_to_the_answer(bank, db):
    def write(key):
        with bank.transaction() as t:
            t.sql("UPDATE wallets SET gold = gold + 1 WHERE id = 1024")
            sys.setprofile(next(iter(is_swept), None))

    sweep(bank, db, write, KeyboardInterrupt, is_swept := [])


@pytest.mark.only("postgresql", "mysql-rr", "sqlite", "django")
def test_a_signals_exception_anywhere_in_a_write_in_autocommit(bank, db):
    def write(key):
        with bank.errors.connection.cursor() as cursor:
            sys.setprofile(next(iter(is_swept), None))
            cursor.execute("UPDATE wallets SET gold = gold + 1 WHERE id = 1024")

    sweep(bank, db, write, Alarm, is_swept := [])


class Expired(gevent.Timeout, Exception):
    pass


@pytest.mark.only("postgresql", "mysql-rr", *ORMS, "psycopg", "pymysql")
@pytest.mark.parametrize("timeout", [gevent.Timeout, Expired])
def test_a_timeout_in_the_middle_of_each_of_our_statements(bank, db, monkeypatch, timeout):
    """The statement has been sent, and its reply is never read."""
    buy = bank.locks.guard(lambda key: bank.credit(), user=lambda key: 1024, once="key")
    cursor_of = Driver._cursor

    def cut_off(driver):
        if (raw := driver.connection) and next(countdown, None) == 0:
            if hasattr(raw, "pgconn"):
                raw.pgconn.send_query(b"SELECT 1")
            elif hasattr(raw, "_execute_command"):
                raw._execute_command(3, "SELECT 1")
            raise timeout
        return cursor_of(driver)

    monkeypatch.setattr(Driver, "_cursor", cut_off)
    for key in itertools.count():
        countdown = iter(range(key, -1, -1))
        try:
            buy(key)
        except timeout:
            with suppress(AnswerLost):  # on the same connection, as a persistent one would be
                buy(key)
            assert db.gold() == key + 1
        else:
            assert (key > 3, next(countdown, None) is not None) == (True, True)
            return
