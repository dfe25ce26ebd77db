"""userlock follows the options of the engine or alias that it was given."""

import django
import pytest
from sqlalchemy import event
from sqlalchemy.pool import NullPool, SingletonThreadPool, StaticPool

from tests.support import banks
from userlock import LockLost

ENGINES = {
    "pool_pre_ping": {"pool_pre_ping": True, "pool_recycle": 0, "pool_use_lifo": True},
    "one connection": {"pool_size": 1, "max_overflow": 0, "pool_timeout": 2},
    "NullPool": {"poolclass": NullPool},
    "StaticPool": {"poolclass": StaticPool},
    "SingletonThreadPool": {"poolclass": SingletonThreadPool},
    "no reset": {"pool_reset_on_return": None},
    "commit on return": {"pool_reset_on_return": "commit"},
    "paramstyle": {"paramstyle": "named"},
    "SERIALIZABLE": {"isolation_level": "SERIALIZABLE"},
    "execution_options": {"execution_options": {"stream_results": False, "no_parameters": True}},
}
ALIASES = [
    ("postgresql", {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}),
    ("postgresql", {"OPTIONS": {"server_side_binding": True}}),
    ("postgresql", {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 5}}}),
    ("postgresql", {"OPTIONS": {"isolation_level": 4, "assume_role": "postgres"}}),
    ("postgresql", {"AUTOCOMMIT": False}),
    ("mysql-rr", {"OPTIONS": {"isolation_level": None, "init_command": "SET sql_mode = 'ANSI'"}}),
    ("sqlite", {"OPTIONS": {"transaction_mode": "IMMEDIATE"}}),
]


def assert_it_checks_and_replays(bank, db, rival, commit=tuple):
    @bank.locks.guard(user=lambda *_: 1024, once="key")
    def buy(key, meanwhile=tuple):
        bank.credit()
        commit()
        meanwhile()
        bank.credit()
        commit()
        return key

    assert (buy("a"), commit(), buy("a"), commit())[::2] == ("a", "a")
    assert db.gold() == 2
    with pytest.raises(LockLost):
        buy("b", rival)
    assert db.gold() == 103


@pytest.mark.only("sqlalchemy")
@pytest.mark.parametrize(
    ("set_up", "name"),
    [("sqlite" if name == "paramstyle" else "postgresql", name) for name in ENGINES],
)
def test_an_engines_options(open_bank, db, rival, monkeypatch, name):
    options, real = ENGINES[name], banks.create_engine
    monkeypatch.setattr(banks, "create_engine", lambda *url, **own: real(*url, **own | options))
    assert_it_checks_and_replays(open_bank(), db, rival)


@pytest.mark.only("sqlalchemy", "postgresql")
def test_a_listener_that_rewrites_statements(bank, db, rival):
    def add_comment(_, __, statement, parameters, *___):
        return f"/* delete */ {statement}", parameters

    event.listen(bank.engine, "before_cursor_execute", add_comment, retval=True)
    assert_it_checks_and_replays(bank, db, rival)


@pytest.mark.only("django")
@pytest.mark.skipif(django.VERSION < (5, 1), reason="some of these options are newer")
@pytest.mark.parametrize(("set_up", "settings"), ALIASES)
def test_an_aliass_options(open_bank, db, rival, settings):
    bank = open_bank(django=settings)
    commit = django.db.transaction.commit if "AUTOCOMMIT" in settings else tuple
    try:
        assert_it_checks_and_replays(bank, db, rival, commit)
    finally:
        django.db.connection.close()
        getattr(django.db.connection, "close_pool", tuple)()
