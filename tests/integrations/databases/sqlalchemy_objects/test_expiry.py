"""Code that worked on a loaded object goes on working once a hold has expired that object."""

import pickle

import pytest
from sqlalchemy import event, inspect, select, text, update
from sqlalchemy.orm import (
    Session,
    contains_eager,
    lazyload,
    noload,
    selectinload,
)
from sqlalchemy.orm.attributes import flag_modified

from tests.support.players import Item, Player, spend


@pytest.mark.parametrize("column", ["notes", "bag"])
@pytest.mark.parametrize("when", ["before the lock", "at once", "after a read"])
def test_json_in_a_variable_gets_both_requests_changes(locks, session, sql, column, when):
    player = session.get(Player, 1)
    value = getattr(player, column)
    if when == "before the lock":
        dict.__setitem__(value, "sword", 1)  # which SQLAlchemy does not notice
    sql(f"""UPDATE players SET {column} = '{{"bow": 1}}'""")
    with locks.hold(1):
        if when == "after a read":
            player.gold -= 30
        if when != "before the lock":
            value["sword"] = 1
        flag_modified(player, column)
        session.commit()
    assert getattr(player, column) == {"sword": 1, "bow": 1}


def test_a_value_that_the_application_gave_is_not_changed_in_place(locks, session, sql):
    session.get(Player, 1).bag = prices = {"sword": 30}
    session.flush()
    session.execute(text("UPDATE players SET bag = '{}'"))
    with locks.hold(1):
        assert (session.get(Player, 1).bag, prices) == ({}, {"sword": 30})


@pytest.mark.parametrize("is_read", [False, True])
def test_a_collection_in_a_variable_can_still_be_changed(locks, session, sql, is_read):
    player = session.get(Player, 1)
    owned = player.owned
    sql("INSERT INTO items VALUES (2, 1, 5, 1)")
    with locks.hold(1):
        assert not is_read or (player.owned is owned and len(owned) == 2)
        owned.remove(owned[0])
        owned.append(Item(id=3))
        session.commit()
    assert sql("SELECT player_id FROM items ORDER BY id") == [(None,), (1,), (1,)]


def test_a_child_that_moves_leaves_its_old_collection(locks, session):
    first, second = session.get(Player, 1), session.get(Player, 2)
    (item,) = first.owned
    assert (item.owner, second.owned) == (first, [])
    with locks.hold(1):
        item.owner = second
        assert (first.owned, second.owned) == ([], [item])


def test_adding_a_detached_object_saves_its_childrens_changes(locks, engine, session, sql):
    with Session(engine) as earlier:
        (item,) = (player := earlier.get(Player, 1)).owned
    with locks.hold(1):
        item.price = 50
        session.add(player)
        session.commit()
    assert sql("SELECT price FROM items") == [(50,)]


def test_a_new_object_keeps_its_values_through_a_rollback(locks, session, sql):
    session.add(item := Item(id=2, price=7))
    session.flush()
    with locks.hold(1):
        session.rollback()
        session.add(item)
        session.commit()
    assert sql("SELECT price FROM items WHERE id = 2") == [(7,)]


@pytest.mark.filterwarnings("ignore:.*noload")
@pytest.mark.parametrize("way", ["selectinload", "lazyload", "contains_eager", "noload"])
def test_a_collection_that_a_query_has_narrowed_stays_narrow(locks, session, sql, way):
    sql("INSERT INTO items VALUES (2, 1, 5, 1)")
    query, dear = select(Player).where(Player.id == 1), Player.owned.and_(Item.price > 1)
    query = {
        "selectinload": lambda: query.options(selectinload(dear)),
        "lazyload": lambda: query.options(lazyload(dear)),
        "contains_eager": lambda: query.join(dear).options(contains_eager(Player.owned)),
        "noload": lambda: query.options(noload(Player.owned)),
    }[way]()
    before = [*(player := session.scalars(query).unique().one()).owned]
    with locks.hold(1):
        assert (player.owned, len(before)) == (before, int(way != "noload"))


def test_a_change_has_the_value_under_the_lock_in_its_history(locks, session, sql):
    player = session.get(Player, 1)
    spend(sql)
    with locks.hold(1):
        player.gold = 5
        assert inspect(player).attrs.gold.history.deleted == [70]


def test_after_the_hold_an_unread_object_has_its_dictionary_again(locks, session):
    player = session.get(Player, 1)
    assert vars(locks.guard(lambda each: each, user=lambda _: 1)(player))["gold"] == 100
    assert b"userlock" not in pickle.dumps(player)


def test_a_generator_that_a_guard_returns_still_reads_again(locks, session, sql):
    player = session.get(Player, 1)
    spend(sql)
    stream = locks.guard(lambda: (player.gold for _ in "a"), user=lambda: 1)()
    assert [*stream] == [70]


def test_a_hold_in_a_listener_after_the_commit(locks, session):
    player, seen = session.get(Player, 1), []
    event.listen(session, "after_commit", locks.guard(lambda _: seen.append(player.name), user=id))
    session.commit()
    assert seen == ["Ann"]


def test_what_a_hold_has_changed_outlives_a_session_that_never_expires(locks, engine):
    with Session(engine, expire_on_commit=False) as session:
        (item,) = (player := session.get(Player, 1)).owned
        with locks.hold(1):
            session.execute(update(Player).where(Player.id == 1).values(gold=70))
            session.add(new := Item(id=2, owner=player))
            session.commit()
    assert (player.gold, player.owned) == (70, [item, new])
