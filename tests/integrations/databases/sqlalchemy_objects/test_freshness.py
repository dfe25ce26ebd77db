"""What a SQLAlchemy session loaded before the lock is read again under it."""

import contextvars
import copy
import pickle
from types import SimpleNamespace

import pytest
import sqlalchemy
from sqlalchemy import event, select
from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.orm import (
    Session,
    selectinload,
)
from sqlalchemy.orm.exc import StaleDataError

from tests.support.actors import Task
from tests.support.players import Item, Player, spend
from userlock import UserLock


def test_a_loaded_object_is_read_again_and_its_unsaved_changes_stay(locks, session, sql, sent):
    player = session.get(Player, 1)
    player.name, player.notes["seen"] = "Bea", True
    spend(sql)
    sent.clear()
    with locks.hold(1):
        assert (player.id, sent) == (1, [])
        assert (player.gold, [each.split()[0] for each in sent]) == (70, ["SELECT"])
        player.gold -= 30
        session.commit()
    assert sql("SELECT gold, name, notes FROM players WHERE id = 1") == [
        (40, "Bea", '{"seen": true}')
    ]


@pytest.mark.parametrize("way", ["get", "a query", "merge"])
def test_looking_it_up_again_gives_the_new_values(locks, session, sql, way):
    player = session.get(Player, 1)
    spend(sql)
    with locks.hold(1):
        found = {
            "get": lambda: session.get(Player, 1),
            "a query": lambda: session.scalars(select(Player).where(Player.id == 1)).one(),
            "merge": lambda: session.merge(Player(id=1)),
        }[way]()
        assert (found is player, found.gold) == (True, 70)


def test_setting_the_value_that_it_had_before_the_lock_is_a_write(locks, session, sql):
    player = session.get(Player, 1)
    spend(sql)
    with locks.hold(1):
        player.gold = 100
        session.commit()
    assert sql("SELECT gold FROM players WHERE id = 1") == [(100,)]


def test_each_hold_reads_again_but_one_that_re_enters_does_not(locks, session, sql):
    player = session.get(Player, 1)
    for gold in (70, 10):
        spend(sql)
        with locks.hold(1):
            assert player.gold == gold
            spend(sql)
            with locks.hold(1):
                assert player.gold == gold


def test_nothing_is_read_again_in_the_mode_off(session, sql):
    player = session.get(Player, 1)
    spend(sql)
    with UserLock("memory://", region="KR", mode="off") as locks, locks.hold(1):
        assert player.gold == 100


@pytest.mark.parametrize("depth", [0, 1, 2, "the session"])
def test_a_guard_finds_the_session_of_an_argument_from_another_thread(locks, session, sql, depth):
    player = Task(session.get, Player, 1).result()
    argument = session if depth == "the session" else player
    if depth in (1, 2):
        argument = {"user": argument}
    if depth == 2:
        argument = SimpleNamespace(state=argument)
    spend(sql)
    assert locks.guard(lambda _: player.gold, user=lambda _: 1)(argument) == 70


def test_a_session_that_another_thread_has_used_since_is_left_alone(locks, session, sql):
    player = session.get(Player, 1)
    Task(contextvars.copy_context().run, session.get, Player, 2).result()
    spend(sql)
    with locks.hold(1):
        assert player.gold == 100


def test_a_relationship_that_may_not_load_lazily_is_read_again(locks, session, sql):
    player = session.get(Player, 1, options=[selectinload(Player.items)])
    other = session.get(Player, 2)
    sql("INSERT INTO items VALUES (2, 1, 5, 1)")
    with locks.hold(1):
        assert [each.id for each in player.items] == [1, 2]
        with pytest.raises(InvalidRequestError, match="lazy='raise'"):
            other.items  # noqa: B018


@pytest.mark.parametrize("way", ["close", "expunge", "delete"])
def test_an_object_that_leaves_its_session_has_its_old_values(locks, session, sql, way):
    player = session.get(Player, 2, options=[selectinload(Player.items)])
    with locks.hold(1):
        session.close() if way == "close" else getattr(session, way)(player)
        session.flush()
        assert (player.gold, player.items) == (100, [])
        session.rollback()


@pytest.mark.filterwarnings("ignore:This collection has been invalidated")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))])
def test_a_copy_that_is_made_under_the_lock_has_its_values(locks, session, duplicate):
    player = session.get(Player, 1, options=[selectinload(Player.items)])
    with locks.hold(1):
        assert (duplicate(player).gold, duplicate(player).items[0].price) == (100, 1)


def test_a_version_column_still_guards_a_change_from_before_the_lock(locks, session, sql):
    if sqlalchemy.__version__ == "2.0.0":
        pytest.skip("this version does not check a version column on SQLite")
    item = session.get(Item, 1)
    item.price += 1
    sql("UPDATE items SET price = 7, version = 2")
    with pytest.raises(StaleDataError), locks.hold(1):
        session.commit()


def test_a_holds_cost_does_not_grow_with_the_session(locks, engine, sql):
    with Session(engine) as session, session.begin():
        session.add_all(Player(id=n) for n in range(3, 201))
    expired = []
    with Session(engine) as session, session.begin():
        players = session.scalars(select(Player)).all()
        event.listen(Player, "expire", listener := lambda *_: expired.append(1))
        for player in players:
            with locks.hold(player.id):
                player.gold += 1
        event.remove(Player, "expire", listener)
    assert (len(expired) < 3 * 200, sql("SELECT sum(gold) FROM players")) == (True, [(20200,)])


def test_an_object_from_a_cache_is_read_again_when_it_joins_a_session(locks, engine, session, sql):
    with Session(engine) as earlier:
        player = earlier.get(Player, 1)
    spend(sql)
    with locks.hold(1):
        session.add(player)
        assert player.gold == 70


def test_a_session_that_does_not_expire_on_commit(locks, engine, sql):
    with Session(engine, expire_on_commit=False) as session:
        session.add(player := Player(id=3))
        session.commit()
        spend(sql)
        with locks.hold(3):
            assert player.gold == 70


def test_a_row_that_the_last_holder_has_deleted_is_not_found(locks, session, sql):
    coupon = session.get(Item, 1)
    sql("DELETE FROM items")
    with locks.hold(1):
        assert (session.get(Item, 1), coupon.price) == (None, 1)


def test_an_assignment_that_changes_nothing_keeps_no_old_value(locks, session, sql):
    player = session.get(Player, 1)
    player.gold = max(player.gold, 0)
    spend(sql)
    with locks.hold(1):
        assert player.gold == 70


def test_a_guard_only_borrows_another_threads_session(locks, session, sql):
    player = session.get(Player, 1)
    whisper = locks.guard(lambda target, is_read: is_read and target.name, user=lambda *_: 2)
    Task(whisper, player, True).result()
    spend(sql)
    with locks.hold(1):
        player.gold -= 30
        Task(whisper, player, False).result()
    assert [bool(locks.inspect(user).holders) for user in (1, 2)] == [True, False]
    assert player.gold == 40
