"""A real process of the release 0.2 shares the tables with this code, in both directions."""

import subprocess
from pathlib import Path

import pytest
from sqlalchemy import inspect

from tests.support.command import USERLOCK
from tests.support.history import RELEASE_0_2, unpack
from userlock.integrations.sqlalchemy import Database

pytestmark = pytest.mark.only("postgresql", "mysql-rr", "sqlite")


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    return unpack(RELEASE_0_2, tmp_path_factory.mktemp("release"))


@pytest.fixture
def shops(run, db, old_code):
    old, new = [run("shop_of_either_release", db.url, path=path) for path in (old_code, None)]
    is_old = [Path(each).is_relative_to(old_code) for each in old.hear() + new.hear()]
    assert is_old == [True, True, False, False]
    return old, new


def ask(shop, *order):
    shop.tell(order)
    return shop.hear()


def test_each_refuses_replays_and_stops_the_other(shops, db):
    old, new = shops
    sword = str({"item": "sword"})
    for first, second, key in [(old, new, "a"), (new, old, "b")]:
        for mine, theirs, outcome in [
            (None, None, "LockLost"),
            (["mail"], None, "LockLost"),
            (None, ["mail"], "LockLost"),
            (["mail"], ["shop"], "written"),
        ]:
            assert ask(first, "write", 1024, mine, True) == "paused"
            assert ask(second, "write", 1024, theirs, False) == "written"
            assert ask(first, "go") == outcome

        before = db.gold()
        assert [ask(each, "buy", key, "sword") for each in (first, second)] == [sword] * 2
        assert [ask(each, "rent", key, "bow") for each in (first, second)] == ["bow"] * 2
        assert ask(second, "rent", key, "axe") == "KeyReused"
        # The old release can neither store a Decimal nor read one, and gives nothing in its place.
        assert [ask(each, "quote", key) for each in (first, second)] == ["1", "AnswerLost"]
        assert ask(first, "buy", key * 2, "sword", True) == "paused"
        assert ask(second, "buy", key * 2, "sword") == sword
        assert (ask(first, "go"), db.gold() - before) == ("LockLost", 4)

    # Only a receipt of this release says what was asked for.
    assert [ask(new, "buy", key, "shield") for key in "ab"] == [sword, "KeyReused"]
    assert ask(new, "write", "01024", None, True) == "paused"
    assert (ask(old, "write", 1024, None, False), ask(new, "go")) == ("written", "LockLost")

    # The old release takes an expired key over, and leaves its second row behind.
    db.sql("UPDATE userlock_receipts SET expires_at = 0")
    assert [ask(each, "buy", "b", "axe") for each in (old, new)] == [str({"item": "axe"})] * 2


def test_the_printed_schema_makes_the_same_tables(db):
    def tables():
        found = inspect(db.admin)
        return {
            name: (
                [(c["name"], str(c["type"]), c["nullable"]) for c in found.get_columns(name)],
                found.get_pk_constraint(name)["constrained_columns"],
                [each["column_names"] for each in found.get_indexes(name)],
            )
            for name in Database.metadata.tables
        }

    Database.metadata.drop_all(db.admin)
    Database.metadata.create_all(db.admin)
    expected = tables()
    Database.metadata.drop_all(db.admin)
    printed = subprocess.check_output([USERLOCK, "schema", db.admin.name], text=True)
    for statement in printed.split(";")[:-1]:
        db.sql(statement)
    assert tables() == expected
