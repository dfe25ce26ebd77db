"""A replay equals the first answer, in its types too, or there is a `ValueError`."""

import collections
import dataclasses
import enum
import importlib.util
import json
import math
import sys
import time as clock
import types
import zoneinfo
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal, localcontext
from pathlib import Path

import pydantic
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from hypothesis import given
from hypothesis import strategies as st

from examples.game import game_pb2
from userlock._values import messages
from userlock._values.answers import decode, encode

from . import samples, strategies, tables
from .samples import BERLIN, ID, Access, Level, Order, Point, Wallet, nested
from .strategies import seeded


def exact(value):
    """What must be the same in a replay. `==` alone takes 1 for True, and ignores time zones."""
    if isinstance(value, enum.Enum):
        return id(value)
    if isinstance(value, set | frozenset):
        contents = collections.Counter(repr(exact(each)) for each in value)
    elif isinstance(value, dict):
        contents = [(exact(key), exact(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        contents = [exact(each) for each in value]
    elif isinstance(value, pydantic.BaseModel):
        contents = exact([dict(value), value.model_fields_set, value.__pydantic_private__])
    elif dataclasses.is_dataclass(value):
        contents = exact([getattr(value, each.name, ...) for each in dataclasses.fields(value)])
    else:
        contents = value if isinstance(value, message.Message) else repr(value)
    return type(value), contents


def replay(value):
    return decode(encode(value).encode("ascii").decode())


def tagged(*tree):
    return "v1:" + json.dumps(tree)


@pytest.fixture
def deploy(monkeypatch):
    """Replaces the module `shop` with one of this source, as a new release does."""

    def deploy(source):
        module = types.ModuleType("shop")
        monkeypatch.setitem(sys.modules, "shop", module)
        imports = "import enum, typing, pydantic; from dataclasses import dataclass, field\n"
        exec(imports + source, vars(module))
        return module

    return deploy


@seeded
@given(strategies.plain_json)
def test_plain_json_is_stored_as_json_writes_it(value):
    assert encode(value) == json.dumps(value)
    assert exact(replay(value)) == exact(value)


@seeded
@given(strategies.data)
def test_data_replays_exactly_and_json_never_misreads_it(value):
    assert exact(replay(value)) == exact(value)
    try:
        old_replay = json.loads(encode(value))
    except ValueError:
        return
    assert exact(old_replay) == exact(value)


def test_every_kind_replays_exactly_and_is_not_json():
    for value in samples.not_json():
        for answer in (value, {"answer": [value]}):
            assert replay(answer) == answer
            assert exact(replay(answer)) == exact(answer)
            with pytest.raises(ValueError):
                json.loads(encode(answer))


def test_plain_json_that_looks_tagged_stays_plain():
    for value in (["decimal", "1"], {"decimal": "1"}, 'v1:["decimal","1"]'):
        assert encode(value) == json.dumps(value)
        assert replay(value) == value
        assert replay((value,)) == (value,)


@pytest.mark.parametrize("text", [' {"a": 1, "a": 2}\n', '"é"', "1E400", "NaN", '["tuple", 1]'])
def test_old_rows_are_read_as_json_reads_them(text):
    assert exact(decode(text)) == exact(json.loads(text))


def test_odd_scalars_that_json_gives_back_are_plain():
    for value in (math.nan, math.inf, -math.inf, -0.0, "\ud800", "\ude00\ud83d", 10**4300 - 1):
        assert encode(value) == json.dumps(value)
        assert exact(replay((value,))) == exact((value,))


def test_huge_ints_and_odd_decimals():
    assert replay([10**4300, -(10**9999)]) == [10**4300, -(10**9999)]
    odd = [Decimal(each) for each in ("sNaN1", "-NaN", "-Infinity", "1.2345E+9")]
    with localcontext(prec=2, capitals=0):
        assert exact(replay(odd)) == exact(odd)


def test_depth_and_cycles():
    assert encode(nested(500, 1)) == json.dumps(nested(500, 1))
    assert replay(nested(100, 1, tuple)) == nested(100, 1, tuple)
    shared = [1]
    assert replay([shared, shared]) == [[1], [1]]
    plain, order = [], Order(None)
    plain += [plain, plain]
    order.item = [order, order]
    for value in (plain, order, nested(101, 1, tuple), nested(200_000, 1)):
        with pytest.raises(ValueError, match=r"cyclic|too deeply"):
            encode(value)
    for text in ("[" * 200_000, "v1:" + '["list",' * 5000 + "1" + "]" * 5000):
        with pytest.raises(ValueError):
            decode(text)


def test_other_subclasses_of_jsons_types_replay_as_their_base():
    class Text(str):
        def __str__(self):
            return "other"

    class Local(enum.IntEnum):
        ONE = 1

    class Word(str, enum.Enum):  # noqa: UP042
        YES = "yes"

    class Row(list, enum.Enum):
        FIRST = [1]  # noqa: RUF012

    ordered = collections.OrderedDict(a=1, b=(2,))
    ordered.move_to_end("a")
    for value, base in [
        (Text("a"), "a"),
        (type("Ratio", (float,), {})(0.5), 0.5),
        (type("Items", (list,), {})([1]), [1]),
        ({Local.ONE: Word.YES}, {1: "yes"}),
        (Row.FIRST, [1]),
        (ordered, {"b": (2,), "a": 1}),
        (collections.defaultdict(list, a=[]), {"a": []}),
    ]:
        assert exact(replay(value)) == exact(base)


class LastValue(dict):
    def items(self):
        return [(key, values[-1]) for key, values in super().items()]


class OtherZone(tzinfo):
    def utcoffset(self, moment):
        return timedelta(0)


@dataclasses.dataclass
class DictWithFields(dict):
    gold: int


@dataclasses.dataclass
class Described:
    gold: int = property(lambda self: clock.time(), lambda self, gold: None)


def test_what_would_not_replay_the_same_is_refused_without_quoting_it():
    @dataclasses.dataclass
    class Local:
        secret: str

    with Path(zoneinfo.TZPATH[0], "UTC").open("rb") as file:
        mislabelled = zoneinfo.ZoneInfo.from_file(file, key="Europe/Berlin")
    for value in [
        *[object(), iter(["secret"]), Order, 1j, pydantic.SecretStr("secret"), Order(object())],
        *[Local("secret"), enum.Enum("Local", "A").A, collections.namedtuple("Local", "a")(1)],
        dataclasses.make_dataclass("Order", ["item"], namespace={"__module__": __name__})(1),
        *[type("Moment", (datetime,), {})(2024, 1, 1), type("Set", (set,), {})(), clock.gmtime()],
        *[time(tzinfo=OtherZone()), datetime(2024, 1, 1, tzinfo=mislabelled)],
        *[LastValue(a=["secret", "b"]), DictWithFields(1), Described(), tables.Player(1, 2)],
    ]:
        with pytest.raises(ValueError) as raised:
            encode(value)
        assert raised.type is ValueError
        assert "secret" not in str(raised.value)


def test_keys_that_become_equal_lose_the_answer():
    class Token(str):
        __eq__, __hash__ = object.__eq__, object.__hash__

    for value in ({Token("a"), Token("a")}, {Token("a"): 1, Token("a"): 2}):
        with pytest.raises(ValueError, match="become equal"):
            replay(value)


def test_attributes_that_are_not_fields_are_kept():
    invoice = replay(samples.Invoice(100, 19))
    assert (invoice.net, invoice.gross, invoice.tax) == (101, 119, 19)
    assert not hasattr(invoice, "paid_at")
    assert replay(samples.Color.OPAQUE) is samples.Color.OPAQUE


def test_a_replayed_model_works_as_the_first():
    wallet = replay(Wallet(gold=1, bonus=2))
    assert wallet.model_dump_json(exclude_unset=True) == '{"gold":1,"bonus":2}'
    wallet.opened = None
    assert wallet.model_fields_set == {"gold", "bonus", "opened"}


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="pydantic 1 does not support it")
def test_pydantic_1(deploy):
    source = "from pydantic import v1\nclass A(v1.BaseModel, extra='allow'):\n a: int; b: int = 0\n"
    first = deploy(source + " _c = v1.PrivateAttr(0)").A(a=1, extra=(2,))
    first._c = 3
    again, text = replay(first), encode(first)
    assert (again, again.__fields_set__, again._c) == (first, {"a", "extra"}, 3)
    deploy("class A(pydantic.BaseModel): a: int; b: int = 0; _c = 0")
    with pytest.raises(ValueError):
        decode(text)


@pytest.mark.parametrize(
    ("old", "make", "new"),
    [
        ("@dataclass\nclass A: a: int", "A(1)", ""),
        ("@dataclass\nclass A: a: int", "A(1)", "@dataclass\nclass A: a: int; b: int = 0"),
        ("@dataclass\nclass A: a: int", "A(1)", "@dataclass\nclass A: b: int"),
        ("@dataclass\nclass A: a: int", "A(1)", "class A: a: int"),
        ("class A(typing.NamedTuple): a: int; b: int", "A(1, 2)", ("a: int; b", "b: int; a")),
        ("class A(pydantic.BaseModel): a: int", "A(a=1)", ("int", "int; b: int = 0")),
        ("class A(pydantic.BaseModel): a: int", "A(a=1)", ("int", "int; _b: int = 0")),
        ("class A(enum.IntEnum): X = 1", "A.X", ("1", "2")),
        ("class A(enum.IntEnum): X = 1", "A.X", ("X", "Y")),
        ("class A(enum.Flag): X = 1; Y = 2; Z = 4", "A.X | A.Y", ("2; Z = 4", "4; Z = 2")),
        ("class A(enum.Flag): X = 1; Y = 2", "A.X | A.Y", ("; Y = 2", "")),
    ],
)
def test_a_class_that_has_changed_loses_the_answer(deploy, old, make, new):
    text = encode(eval(make, vars(deploy(old))))
    redeployed = deploy(old)
    assert decode(text) == eval(make, vars(redeployed))
    deploy(new if isinstance(new, str) else old.replace(*new))
    with pytest.raises(ValueError):
        decode(text)


def test_a_new_default_does_not_change_a_replay(deploy):
    source = "@dataclass\nclass A: fee: int = field(init=False, default=%d)"
    text = encode(deploy(source % 1).A())
    deploy(source % 2)
    assert decode(text).fee == 1


def test_a_zone_whose_rules_have_changed_loses_the_answer():
    text = encode(datetime(2024, 1, 1, tzinfo=BERLIN))
    with pytest.raises(ValueError, match="rules"):
        decode(text.replace("Europe/Berlin", "Europe/London"))
    for key in ("Europe", "Europe/Nowhere", "../UTC", "a" * 5000):
        with pytest.raises(ValueError, match="time zone"):
            decode(text.replace("Europe/Berlin", key))


def packet_class(change):
    """`Packet` in a pool of its own, after `change` has edited its file's messages."""
    file = descriptor_pb2.FileDescriptorProto.FromString(game_pb2.DESCRIPTOR.serialized_pb)
    change({each.name: each for each in (*file.message_type, *file.enum_type)})
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("game.Packet"))


@pytest.mark.parametrize(
    "change",
    [
        lambda named: setattr(named["Gift"].field[1], "name", "gems"),
        lambda named: setattr(named["Gift"].field[1], "number", 9),
        lambda named: setattr(named["Gift"].field[1], "type", 18),
        lambda named: setattr(named["Gift"].field[1], "label", 3),
        lambda named: setattr(named["Region"].value[1], "number", 9),
    ],
)
def test_a_message_whose_fields_have_changed_loses_the_answer(monkeypatch, change):
    text = encode(game_pb2.Packet(region=game_pb2.KR, gift=game_pb2.Gift(gold=5)))
    monkeypatch.setattr(messages, "_find_message_class", lambda _: packet_class(lambda _: None))
    assert decode(text).gift.gold == 5
    monkeypatch.setattr(messages, "_find_message_class", lambda _: packet_class(change))
    with pytest.raises(ValueError, match="have changed"):
        decode(text)


def test_a_message_of_another_pool_or_with_damaged_bytes_is_refused():
    with pytest.raises(ValueError, match="can't be found"):
        encode(packet_class(lambda _: None)())
    with pytest.raises(ValueError, match="can't be parsed"):
        decode(encode(game_pb2.Buy()).replace('""', '"/w=="'))


def test_decoding_runs_none_of_a_classes_code(deploy):
    shop = deploy("""
calls = []
def spy(*arguments, **keywords): calls.append(arguments)
def __getattr__(name): spy(name)
@dataclass
class A: a: int
class B(enum.Flag): X = 1; Y = 2
class Plain: __init__ = spy
""")
    texts = [encode(shop.A(1)), tagged("enum", "shop:B", "X|Y", 3)]
    shop.A.__new__ = shop.A.__init__ = shop.A.__setattr__ = shop.B._missing_ = shop.spy
    shop.A.a = property(None, shop.spy)
    shop.calls.clear()
    assert [type(decode(text)) for text in texts] == [shop.A, shop.B]
    for name in ("shop:missing", "shop:spy", "shop:Plain", "shop:calls", "builtins:object"):
        for kind in ("dataclass", "pydantic", "pydantic1", "namedtuple", "enum"):
            with pytest.raises(ValueError):
                decode(tagged(kind, name, ["list"], ["dict"]))
    assert shop.calls == []


def test_decoding_builds_only_the_kind_that_was_stored():
    with pytest.raises(ValueError, match="kind"):
        decode(encode(Order(1)).replace("dataclass", "pydantic"))
    with pytest.raises(ValueError, match="ORM"):
        decode(tagged("dataclass", f"{tables.__name__}:Player", ["list", "gold", "id"], ["dict"]))


def test_decoding_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    text = tagged("dataclass", "unloaded:A", ["list"], ["dict"])
    with pytest.raises(ValueError):
        decode(text)
    spec = importlib.util.find_spec("unloaded")
    lazy = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(lazy)
    with monkeypatch.context() as patch, pytest.raises(ValueError):
        patch.setitem(sys.modules, "unloaded", lazy)
        decode(text)


@pytest.mark.parametrize(
    "text",
    [
        *["", "secret", "v2:1", "v1:", "v1:[]", 'v1:{"secret":1}', tagged("secret")],
        *[tagged("decimal", "secret"), tagged("date", "secret"), tagged("bytes", "secret!")],
        *[tagged("dict", "secret"), tagged("set", ["list"]), tagged("timedelta", 10**30, 0, 0)],
        tagged("protobuf", "secret", "", ["bytes", ""]),
    ],
)
def test_malformed_text_is_a_value_error_that_does_not_quote_it(text):
    with localcontext(traps=[]), pytest.raises(ValueError) as raised:
        decode(text)
    assert raised.type is ValueError
    assert "secret" not in str(raised.value)


TREES = [json.loads(encode(value).removeprefix("v1:")) for value in samples.not_json()]


@seeded
@given(st.sampled_from(TREES), strategies.plain_json | st.sampled_from(TREES))
def test_a_damaged_tree_raises_nothing_but_value_errors(tree, part):
    for index in range(len(tree)):
        try:
            decode(tagged(*tree[:index], part, *tree[index + 1 :]))
        except ValueError as error:
            assert type(error) is ValueError


PINNED = [
    ({"gold": [1, None]}, '{"gold": [1, null]}'),
    ((1, [b"a"], {2: {3}}), 'v1:["tuple",1,["list",["bytes","YQ=="]],["dict",2,["set",3]]]'),
    (Decimal("1.50"), 'v1:["decimal","1.50"]'),
    (ID, 'v1:["uuid","12345678-1234-5678-1234-567812345678"]'),
    (date(2024, 1, 2), 'v1:["date","2024-01-02"]'),
    (
        time(3, tzinfo=UTC),
        'v1:["time","03:00:00+00:00",0,["tuple","timezone",["timedelta",0,0,0]]]',
    ),
    (
        datetime(2024, 10, 27, 2, tzinfo=BERLIN, fold=1),
        'v1:["datetime","2024-10-27T02:00:00+01:00",1,["tuple","zoneinfo","Europe/Berlin"]]',
    ),
    (Level.LOW, 'v1:["enum","tests.values.samples:Level","LOW",1]'),
    (Access(3), 'v1:["enum","tests.values.samples:Access","READ|WRITE",3]'),
    (Point(1, 2), 'v1:["namedtuple","tests.values.samples:Point",["list","x","y"],["dict"],1,2]'),
    (
        Order.Line(1),
        'v1:["dataclass","tests.values.samples:Order.Line",["list","price"],["dict","price",1]]',
    ),
    (
        samples.Doubled(Amount=1),
        'v1:["pydantic","tests.values.samples:Doubled",["list","__pydantic_extra__",'
        '"__pydantic_fields_set__","__pydantic_private__","amount"],["dict","amount",2,'
        '"__pydantic_extra__",null,"__pydantic_fields_set__",["set","amount"],'
        '"__pydantic_private__",null]]',
    ),
    (
        game_pb2.Packet(serial=1),
        'v1:["protobuf","game.Packet","b1f8c76f9590d406",["bytes","QAE="]]',
    ),
]


def test_the_stored_format_does_not_change():
    for value, text in PINNED:
        assert encode(value) == text
        assert exact(decode(text)) == exact(value)
