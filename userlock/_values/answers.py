"""The default codec for stored answers: a replay equals the first answer, or decoding fails.

Plain JSON is stored as `json.dumps` writes it. Anything else is `PREFIX` and then a JSON tree, in
which a scalar stands for itself and every list is `[kind, *parts]`. Release 0.2 calls `json.loads`
on these texts: the prefix makes that fail, where it would replay the tree as the answer.
"""

import json
import re
from base64 import b64decode, b64encode
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal, InvalidOperation
from enum import Flag
from typing import Any
from uuid import UUID

from . import messages, records
from .errors import VALUE_ERRORS, Unsupported
from .kinds import BUILT_IN, MAX_DEPTH, kind_of
from .names import find_class, name_of
from .zones import describe_zone, rebuild_zone

PREFIX = "v1:"

_INT_LIMIT = 10**4300  # Python refuses to write or read more decimal digits
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON reads it as one character
_TO_BASE: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}


def encode(value: object) -> str:
    """The ASCII text to store. Raises `ValueError` if a replay could not be the same."""
    try:
        if _is_plain(value):
            return json.dumps(value)
        return PREFIX + json.dumps(_pack(value, 0), separators=(",", ":"))
    except VALUE_ERRORS as error:
        raise _failure(error, "it is cyclic or malformed") from None


def decode(text: str) -> Any:
    """The value that was encoded. Raises `ValueError` if it can't be rebuilt as it was."""
    try:
        if text.startswith(PREFIX):
            return _unpack(json.loads(text.removeprefix(PREFIX)))
        return json.loads(text)
    except VALUE_ERRORS as error:
        raise _failure(error, "the stored text is malformed") from None


def _failure(error: Exception, cause: str) -> ValueError:
    if isinstance(error, Unsupported):
        return ValueError(str(error))
    if isinstance(error, RecursionError):
        return ValueError("it is nested too deeply")
    return ValueError(f"{cause} ({type(error).__name__})")  # the error's message may quote data


def _is_plain_scalar(value: Any) -> bool:
    cls = type(value)
    if cls is str:
        return value.isascii() or not _SURROGATE_PAIR.search(value)
    if cls is int:
        return bool(abs(value) < _INT_LIMIT)
    return value is None or cls is bool or cls is float


def _is_plain(value: Any) -> bool:
    """Whether JSON gives it back exactly. Depth and cycles are left for `json.dumps` to refuse."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if type(value) is not list and type(value) is not dict:
            if not _is_plain_scalar(value):
                return False
        elif id(value) not in seen:
            seen.add(id(value))
            pending += value
            if type(value) is dict:
                if set(map(type, value)) - {str}:
                    return False
                pending += value.values()
    return True


def _pack(value: Any, depth: int) -> Any:
    def packed(*parts: object) -> list[Any]:
        return [kind, *[_pack(part, depth + 1) for part in parts]]

    if _is_plain_scalar(value):
        return value
    if depth >= MAX_DEPTH:
        raise Unsupported("it is cyclic or nested too deeply")
    cls = type(value)
    kind = kind_of(cls)
    match kind:
        case "enum":
            return _pack_member(value, depth)
        case "protobuf":
            return packed(*messages.identify(cls), messages.serialize(value))
        case "dataclass" | "pydantic" | "pydantic1" | "namedtuple":
            items = tuple.__iter__(value) if kind == "namedtuple" else ()
            return packed(name_of(cls), records.field_names(cls), records.state_of(value), *items)
        case "list":
            return packed(*list.copy(value))
        case "dict":
            shown = dict(value.items())
            if cls is not dict and not dict.__eq__(shown, value):  # as a multi-valued dict does
                raise Unsupported(f"the class {cls.__qualname__} shows other items than it holds")
            return packed(*[part for pair in shown.items() for part in pair])
        case _ if cls not in BUILT_IN:
            return _pack_as_base(value, depth)
        case "tuple" | "set" | "frozenset":
            return packed(*value)
        case "str":
            return packed(value.encode("utf-8", "surrogatepass"))
        case "int":
            return packed(hex(value))
        case "bytes" | "bytearray":
            return packed(b64encode(value).decode())
        case "timedelta":
            return packed(value.days, value.seconds, value.microseconds)
        case "datetime" | "time":
            return packed(value.isoformat(), value.fold, describe_zone(value.tzinfo))
        case _:  # a date, a Decimal or a UUID
            return packed(str(value))


def _pack_as_base(value: Any, depth: int) -> Any:
    cls = type(value)
    for base, convert in _TO_BASE.items():
        if issubclass(cls, base):
            return _pack(convert(value), depth)
    raise Unsupported(f"the class {cls.__qualname__} can't be rebuilt by its name")


def _pack_member(member: Any, depth: int) -> Any:
    cls = type(member)
    try:
        tree = ["enum", name_of(cls), member._name_]
        if _find_member(cls, member._name_, member._value_) is not member:
            raise Unsupported("an enum's member can't be found by its name")
    except Unsupported:
        if issubclass(cls, list | dict):
            return _pack(list(member) if isinstance(member, list) else dict(member), depth)
        return _pack_as_base(member, depth)
    with suppress(Unsupported):  # a member whose value is not data is known by its name alone
        tree.append(_pack(member._value_, depth + 1))
    return tree


def _find_member(cls: Any, name: str | None, *value: Any) -> Any:
    """The member of this name, which must still have the value, if one is given."""
    member = cls._member_map_.get(name)
    if member is None and issubclass(cls, Flag):
        # This makes a combination of flags as `cls(value)` does, but with none of the class's code.
        member = vars(Flag)["_missing_"].__func__(cls, *value)
        member = member if type(member) is cls and member._name_ == name else None
    if member is None or value not in ((), (member._value_,)):
        raise Unsupported(f"the members of {cls.__qualname__} have changed")
    return member


def _unpack(tree: Any) -> Any:
    if type(tree) is dict:
        raise Unsupported("the stored text is malformed")
    if type(tree) is not list:
        return tree
    kind, parts = tree[0], [_unpack(part) for part in tree[1:]]
    match kind, parts:
        case "enum", [name, member, *value]:
            return _find_member(_find_class_of(kind, name), member, *value)
        case "protobuf", [name, schema, serialized]:
            return messages.parse(name, schema, serialized)
        case "dataclass" | "pydantic" | "pydantic1" | "namedtuple", [name, fields, state, *items]:
            return records.rebuild(_find_class_of(kind, name), fields, state, items)
        case "list", _:
            return parts
        case "tuple", _:
            return tuple(parts)
        case "dict", _:
            return _complete(dict(zip(parts[::2], parts[1::2], strict=True)), len(parts) // 2)
        case "set" | "frozenset", _:
            return _complete(set(parts) if kind == "set" else frozenset(parts), len(parts))
        case "str", [bytes(encoded)]:
            return encoded.decode("utf-8", "surrogatepass")
        case "int", [str(text)]:
            return int(text, 16)
        case "bytes" | "bytearray", [str(text)]:
            return (bytes if kind == "bytes" else bytearray)(b64decode(text, validate=True))
        case "timedelta", [int(days), int(seconds), int(microseconds)]:
            return timedelta(days, seconds, microseconds)
        case "datetime" | "time", [str(text), int(fold), zone]:
            local = (datetime if kind == "datetime" else time).fromisoformat(text)
            moment = local.replace(fold=fold, tzinfo=rebuild_zone(zone))
            if moment.isoformat() != text:  # the text includes the offset from UTC
                raise Unsupported("the rules of a time zone have changed")
            return moment
        case "date", [str(text)]:
            return date.fromisoformat(text)
        case "decimal", [str(text)]:
            return Decimal(text, Context(traps=[InvalidOperation]))
        case "uuid", [str(text)]:
            return UUID(text)
    raise Unsupported("the stored text is malformed, or is from a later release")


def _find_class_of(kind: str, name: str) -> Any:
    cls = find_class(name)
    if kind_of(cls) != kind:
        raise Unsupported(f"the class {cls.__qualname__} is no longer of the kind {kind}")
    return cls


def _complete(collection: Any, length: int) -> Any:
    if len(collection) != length:
        raise Unsupported("keys that were different have become equal")
    return collection
