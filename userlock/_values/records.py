"""Reads and rebuilds dataclasses, pydantic models and named tuples, running none of their code."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from inspect import getattr_static
from types import MemberDescriptorType
from typing import Any

from .errors import Unsupported
from .kinds import kind_of

_MISSING = object()


def field_names(cls: Any) -> list[str]:
    """What must be the same in the class that stored an answer and the class that replays it."""
    kind = kind_of(cls)
    if kind == "namedtuple":
        return list(cls._fields)
    if kind == "dataclass":
        names = [field.name for field in dataclasses.fields(cls)]
    else:
        fields = cls.model_fields if kind == "pydantic" else cls.__fields__
        names = [*fields, *cls.__private_attributes__]
    return sorted({*names, *_slots(cls)})


def state_of(record: Any) -> dict[str, Any]:
    """All of its attributes, since nothing will run `__post_init__` again to set the others."""
    cls: type = type(record)
    _refuse_mapped(cls)
    state = dict(_namespace(record)) if cls.__dictoffset__ else {}
    state.pop("__orig_class__", None)  # what `typing` notes on the result of `Box[int](...)`
    for name, slot in _slots(cls).items():
        with suppress(AttributeError):  # it was never set
            state[name] = slot.__get__(record)
    for field in dataclasses.fields(cls) if kind_of(cls) == "dataclass" else ():
        if field.name not in state and field.name not in _slots(cls):
            # The default of an `init=False` field stays on the class, where a deploy may change it.
            # A descriptor is found here too, and is not data: its value could be anywhere.
            default = getattr_static(cls, field.name, _MISSING)
            if default is not _MISSING:
                state[field.name] = default
    return state


def compared_fields(record: Any) -> dict[str, Any]:
    """The fields of a dataclass or a pydantic model that say what its sender asked for."""
    cls, state = type(record), state_of(record)
    kind = kind_of(cls)
    if kind == "dataclass":
        names: Iterable[str] = [field.name for field in dataclasses.fields(cls) if field.compare]
    else:
        names = state["__pydantic_fields_set__" if kind == "pydantic" else "__fields_set__"]
    extras = state.get("__pydantic_extra__") or {}
    return {name: state[name] for name in names if name in state} | extras


def rebuild(cls: Any, names: list[str], state: Mapping[str, Any], items: list[Any]) -> Any:
    """An instance with this state and, for a named tuple, these items."""
    _refuse_mapped(cls)
    is_tuple = kind_of(cls) == "namedtuple"
    if names != field_names(cls) or len(items) != (len(names) if is_tuple else 0):
        raise Unsupported(f"the fields of {cls.__qualname__} have changed")
    record = tuple.__new__(cls, items) if is_tuple else object.__new__(cls)
    for name, value in state.items():
        if name in _slots(cls):
            _slots(cls)[name].__set__(record, value)
        else:
            _namespace(record)[name] = value
    return record


def _refuse_mapped(cls: type) -> None:
    # This is not cached with the class's kind, as SQLAlchemy can map a class at any time.
    if any("_sa_class_manager" in vars(each) for each in cls.__mro__):
        raise Unsupported(f"the class {cls.__qualname__} is mapped by an ORM")


def _namespace(record: object) -> Any:
    return object.__getattribute__(record, "__dict__")


@lru_cache(maxsize=512)
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: attribute
        for each in reversed(cls.__mro__)
        for name, attribute in vars(each).items()
        if type(attribute) is MemberDescriptorType
    }
