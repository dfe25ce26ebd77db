"""Arguments that ask for the same thing have one digest, and what is not data has none."""

import collections
import dataclasses
import enum
import json
import math
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal, localcontext

import pydantic
import pytest
import sqlalchemy
from hypothesis import given
from sqlalchemy import orm

from examples.game import game_pb2
from userlock._values.answers import decode, encode
from userlock._values.arguments import MAX_ITEMS
from userlock._values.arguments import digest_of_argument as digest

from . import samples, strategies, tables
from .samples import BERLIN, ID, Order, Wallet, nested, struct
from .strategies import seeded

NOON = datetime(2024, 1, 1, 12)


def groups():
    """The values of a group ask for the same thing, and no two groups do."""

    moved, other = (dataclasses.make_dataclass(name, ["item"]) for name in ("Order", "Refund"))
    audited = Wallet(gold=7)
    audited._audit = object()
    return [
        [7, "7", 7.0, Decimal("7.00"), type("Id", (int,), {"__int__": lambda _: 0})(7)],
        [1, samples.Level.LOW, samples.Access.READ, Decimal("1.0"), Decimal("1.00")],
        [0, -0.0, Decimal("-0E+900")],
        [100, Decimal("1E+2")],
        [0.1, Decimal("0.10"), "0.1"],
        [math.nan, Decimal("-NaN"), Decimal("sNaN")],
        [math.inf, Decimal("Infinity")],
        [Decimal("1E+999999999"), Decimal("10E+999999998")],
        [ID, str(ID)],
        [samples.Color.RED, "red"],
        [b"7", bytearray(b"7")],
        [[7, 8], ("7", 8), samples.Point(7, 8)],
        [{7, "a"}, frozenset(["a", "7"])],
        [{7: [1], "b": 2}, {"b": 2, "7": ("1",)}, collections.OrderedDict({"b": 2, 7: [1]})],
        [Order(7), Order("7", note=object()), moved(7)],
        *[[each] for each in (other(7), {"item": 7}, {"gold": 7})],
        [Wallet(gold=7), audited],
        [NOON.replace(tzinfo=UTC), NOON.replace(hour=13, tzinfo=BERLIN)],
        [time(12, tzinfo=UTC), time(13, tzinfo=timezone(timedelta(hours=1)))],
        [struct(**{str(key): key for key in range(200)[::step]}) for step in (1, -1)],
        *[[datetime(2024, 10, 27, 2, tzinfo=BERLIN, fold=fold)] for fold in (0, 1)],
        *[[each] for each in (True, False, None, "True", "None", "", "07", " 7", -7, -math.inf)],
        *[[each] for each in ([], {}, set(), [[]], [7], [8, 7], {7}, {7: 8}, {8: 7}, b"")],
        *[[each] for each in (["aT", "b"], ["a", "Tb"], "\ud83d\ude00", "\U0001f600")],
        *[[each] for each in (10**5000, 10**5000 + 1, 2**53 + 1, 2**53)],
        *[[Decimal("1." + "0" * 40 + last)] for last in "12"],
        *[[each] for each in (NOON, NOON.replace(microsecond=1), NOON.date(), NOON.time())],
        *[[each] for each in (timedelta(0), timedelta(1), Order(8), game_pb2.Gift(gold=7))],
        *[[Wallet(gold=7, opened=None)], [Wallet(gold=7, bonus=1)], [game_pb2.Gift(gold=8)]],
    ]


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: {"a": [Order(value)]}])
def test_what_asks_for_the_same_thing(wrap):
    seen = {None: "not compared"}
    for index, group in enumerate(groups()):
        with localcontext(prec=1, capitals=0):
            digests = {digest(wrap(value)) for value in group}
        assert len(digests) == 1, group
        assert seen.setdefault(digests.pop(), index) == index, group


@seeded
@given(strategies.data)
def test_data_has_the_digest_of_its_replay(value):
    assert digest(value) == digest(decode(encode(value))) is not None


@seeded
@given(strategies.plain_json)
def test_a_trip_through_json_changes_no_digest(value):
    sent = {1: (value, samples.Region.KR, samples.Level.LOW)}
    assert digest(sent) == digest(json.loads(json.dumps(sent))) is not None


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="pydantic 1 does not support it")
def test_pydantic_1():
    from pydantic import v1

    class Old(v1.BaseModel, extra="allow"):
        gold: int
        at: datetime = v1.Field(default_factory=datetime.now)

    assert digest(Old(gold=7, bonus=1)) == digest(
        dataclasses.make_dataclass("Old", ["gold", "bonus"])(7, 1)
    )


def test_what_is_not_data_is_not_compared():
    @dataclasses.dataclass
    class Cursor:
        position: int

        def __next__(self):
            raise AssertionError("it was consumed")

    class Unhashable(type):
        __hash__ = None

    items = iter([1])
    for value in [
        *[object(), Order, len, items, Cursor(0), range(3), {}.keys(), samples.Color.OPAQUE],
        *[pydantic.SecretStr("a"), NOON.replace(tzinfo=tzinfo()), Unhashable("A", (), {})()],
    ]:
        assert [digest(each) for each in (value, [1, value], {1: value}, Order(value))] == [
            None
        ] * 4
    assert list(items) == [1]


def test_lazy_objects_are_not_triggered():
    def trigger(*arguments):
        raise AssertionError("it was triggered")

    methods = dict.fromkeys(["__getattribute__", "__iter__", "__len__", "__eq__"], trigger)
    for base in (object, dict, list):
        lazy = type("Lazy", (base,), {**methods, "__class__": property(trigger)})()
        digests = [digest(lazy), digest([lazy]), digest(Wallet.model_construct(gold=lazy))]
        assert digests == [None] * 3


def test_a_multi_valued_dict_is_compared_by_all_of_its_values():
    class MultiDict(dict):
        def __getitem__(self, key):
            return super().__getitem__(key)[-1]

        def items(self):
            return [(key, self[key]) for key in self]

    assert digest(MultiDict(a=[1, 3])) == digest({"a": [1, 3]}) != digest(MultiDict(a=[2, 3]))


def test_orm_objects_are_not_compared_and_cause_no_query():
    engine = sqlalchemy.create_engine("sqlite://")
    tables.Table.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(player := tables.Player(1, 100))
        assert digest(player) is None
        session.commit()
        assert digest([player]) is None
        assert sqlalchemy.inspect(player).expired
    engine.dispose()


def test_a_class_that_is_mapped_later_is_no_longer_compared():
    cls = dataclasses.make_dataclass("Late", ["id"])
    assert digest(cls(1)) is not None
    registry = orm.registry()
    column = sqlalchemy.Column("id", sqlalchemy.Integer, primary_key=True)
    registry.map_imperatively(cls, sqlalchemy.Table("late", registry.metadata, column))
    assert digest(cls(1)) is None


def test_limits():
    assert digest([0] * MAX_ITEMS) and digest(dict.fromkeys(range(MAX_ITEMS)))
    assert digest(nested(100, 1))
    cyclic, doubling = [], []
    cyclic += [cyclic, Order(cyclic)]
    for _ in range(60):
        doubling = [doubling, doubling]
    for value in ([0] * (MAX_ITEMS + 1), [[0] * 100] * 100, nested(101, 1), cyclic, doubling):
        assert digest(value) is None


@pytest.mark.parametrize(("filler", "other"), [("a", "b"), (b"a", b"b")])
def test_text_and_bytes_of_any_length_are_compared(filler, other):
    assert None is not digest([filler * 2**22]) != digest([filler * (2**22 - 1) + other])


PINNED = [
    (7, "f005e93def09f72e6e16f17cc61ccf78"),
    (
        [None, True, 1.5, "é", b"a", ID, 10**700, Decimal("1E+700")],
        "f308dfa9c9df5efc95260ac91fa50170",
    ),
    ({"b": {1, "x"}, 2: enum.Enum("A", "X").X}, "8a53faa61807e1a235e9bb9c39ec4486"),
    (
        [date(2024, 1, 2), NOON, NOON.replace(tzinfo=BERLIN), time(1), timedelta(1, 2, 3)],
        "fff5b8409951a2587d6a7b1a6544d149",
    ),
    ([Order(1), Wallet(gold=2, bonus=3)], "aee15a7a8c621166f73d261a22c760b3"),
    (game_pb2.Packet(serial=1, buy=game_pb2.Buy(item="sword")), "42a674fc516a4953ba2ea8f39daf8993"),
]


def test_digests_do_not_change_between_releases():
    assert [digest(value) for value, _ in PINNED] == [pinned for _, pinned in PINNED]
