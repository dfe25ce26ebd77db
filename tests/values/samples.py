"""Classes that can be found by name, and values of every kind that once handles."""

import dataclasses
import enum
from collections import namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pydantic.dataclasses
from google.protobuf import descriptor_pb2, struct_pb2

from examples.game import game_pb2

T = TypeVar("T")
ID = UUID("12345678-1234-5678-1234-567812345678")
BERLIN = ZoneInfo("Europe/Berlin")


class Color(enum.Enum):
    RED = "red"
    MIXED = (1, frozenset("abc"))
    OPAQUE = object()


class Level(enum.IntEnum):
    LOW = 1


class Region(enum.StrEnum):
    KR = "kr"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Bits(enum.IntFlag):
    ONE = 1


class Point(NamedTuple):
    x: Any
    y: Any


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Order:
    item: Any
    note: Any = dataclasses.field(default="", compare=False)

    @dataclasses.dataclass(frozen=True, slots=True)
    class Line:
        price: Any


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


@dataclasses.dataclass
class Invoice:
    net: int
    rate: dataclasses.InitVar[int]
    gross: int = dataclasses.field(init=False)
    currency: str = dataclasses.field(init=False, default="EUR")
    paid_at: Any = dataclasses.field(init=False, compare=False, repr=False)

    def __post_init__(self, rate):
        self.tax = self.net * rate // 100
        self.net, self.gross = self.net + 1, self.net + self.tax


class Wallet(pydantic.BaseModel, extra="allow"):
    gold: Any
    opened: datetime | None = None
    _audit: Any = pydantic.PrivateAttr(default=None)


class Doubled(pydantic.BaseModel, frozen=True):
    amount: int = pydantic.Field(alias="Amount")

    @pydantic.field_validator("amount")
    @classmethod
    def double(cls, amount):
        return amount * 2


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Numbers(pydantic.RootModel[list[int]]):
    pass


@pydantic.dataclasses.dataclass
class Checked:
    amount: int


def struct(**fields):
    message = struct_pb2.Struct()
    message.update(fields)
    return message


def nested(depth, innermost, container=list):
    for _ in range(depth):
        innermost = container([innermost])
    return innermost


def not_json():
    """Values that JSON refuses or alters."""
    audited = Wallet(gold=Decimal("1.50"), opened="2024-05-01T10:00:00+09:00", bonus=(1, 2))
    audited._audit = {ID}
    return [
        *[{1: "a"}, {None: 1}, {True: 1}, {1.5: 1}],
        *[(), (1, [2, (3,)]), set(), {"a", "b", "c", 4}, frozenset({(1, "x"), ("y",)})],
        *[b"", b"\x00\xff", bytearray(b"ab"), {1: "a", "1": "b", None: 0, (1, 2): 3, 1.5: 4}],
        *[Decimal("1.50"), Decimal("-0"), Decimal("1E+999999"), Decimal("1." + "1" * 60), ID],
        *["\ud83d\ude00", {"\ud83d\ude00": 1, "\U0001f600": 2}, ("\ud800", -0.0, float("inf"))],
        *[date.min, time(1, 2, 3, 4, fold=1), time(1, tzinfo=BERLIN), time(1, tzinfo=UTC)],
        *[timedelta.max, timedelta(microseconds=-1), datetime.max, datetime(2024, 1, 1, fold=1)],
        *[datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN, fold=fold) for fold in (0, 1)],
        datetime(2024, 3, 31, 2, 30, tzinfo=BERLIN),  # a time that the clocks skipped
        datetime.min.replace(tzinfo=timezone(timedelta(hours=9), "KST")),
        datetime(2024, 1, 1, tzinfo=timezone(timedelta(microseconds=-1))),
        *[Color.RED, Color.MIXED, Level.LOW, Region.KR, {Region.KR: Level.LOW}],
        *[Access.READ, Access.READ | Access.WRITE, Access(0), Bits(9), ~Bits.ONE],
        *[Point(1, (2,)), Pair([], None), Order({Order.Line(ID)}, "gift"), Box[int](1)],
        *[Invoice(100, 19), Wallet(gold=1), audited, Doubled(Amount=2), Numbers([1]), Checked(1)],
        Page[Doubled](items=[Doubled(Amount=1)]),
        game_pb2.Packet(region=game_pb2.KR, buy=game_pb2.Buy(item="sword")),
        game_pb2.ClaimMail(),
        descriptor_pb2.DescriptorProto.ExtensionRange(start=1),
        descriptor_pb2.UninterpretedOption.NamePart(name_part="a required field is unset"),
        struct(gold=1),
    ]
