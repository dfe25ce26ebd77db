"""A handler that is marked as read-only does not write in silence."""

from contextlib import suppress

import pytest

from userlock import read_only

pytestmark = pytest.mark.only("sqlite", "sqlalchemy", "django", "peewee", "sqlite3")


def reported(events):
    return [each.label for each in events if each.kind == "unlocked_write"]


def test_its_writes_are_reported_once_a_request_and_logged_once_a_minute(bank, events, caplog):
    @bank.locks.guard(label="profile")
    @read_only
    def profile():
        bank.credit(), bank.credit()

    profile(), profile()
    assert (reported(events), bank.gold()) == (["profile"] * 2, 4)
    assert [each.levelname for each in caplog.records] == ["ERROR"]


@pytest.mark.parametrize("way", ["a read", "a rollback", "a hold", "unchecked"])
def test_what_is_not_reported(bank, events, way):
    @bank.locks.guard
    @read_only
    def profile():
        if way == "a read":
            return bank.gold()
        if way == "a rollback":
            return bank.credit(reached=lambda point: 1 / (point != "before the commit"))
        with bank.locks.hold(1024) if way == "a hold" else bank.locks.unchecked():
            return bank.credit()

    with suppress(ZeroDivisionError):
        profile()
    assert (reported(events), bank.gold()) == ([], int(way in ("a hold", "unchecked")))
