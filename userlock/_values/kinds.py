"""Which classes are data, and of what kind. Only a class is asked, so lazy objects stay lazy."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from inspect import getattr_static
from types import BuiltinFunctionType, NoneType
from uuid import UUID

from .errors import Unsupported
from .names import find_imported

MAX_DEPTH = 100  # which also ends the walk through a cyclic value

# The kinds' names are stored in answers, so they must not change.
BUILT_IN: dict[type, str] = {
    cls: cls.__name__.lower()
    for classes in (
        (NoneType, bool, int, float, str, list, dict),
        (tuple, set, frozenset, bytes, bytearray, Decimal, UUID, date, time, datetime, timedelta),
    )
    for cls in classes
}


def kind_of(cls: type) -> str:
    """The kind of data that a class's instances are. A subclass has the kind of its base."""
    kind = BUILT_IN.get(cls) or _classify(cls)
    if kind is None:
        raise Unsupported(f"the class {cls.__qualname__} is not data")
    return kind


@lru_cache(maxsize=512)
def _classify(cls: type) -> str | None:
    def declares(name: str) -> bool:
        return any(name in vars(each) for each in cls.__mro__)

    if issubclass(cls, Enum):
        return "enum"
    if declares("__next__") or declares("__anext__"):
        return None
    if find_imported("google.protobuf.message", "Message") in cls.__mro__:
        return "protobuf"
    for module in ("pydantic.main", "pydantic.v1.main"):
        if (model := find_imported(module, "BaseModel")) in cls.__mro__:
            return "pydantic" if "model_construct" in vars(model) else "pydantic1"
    if declares("__dataclass_fields__"):
        # A base that is written in C, such as `dict`, has contents that are in no attribute.
        constructors = [type(vars(each).get("__new__")) for each in cls.__mro__[:-1]]
        return None if BuiltinFunctionType in constructors else "dataclass"
    base = next((each for each in cls.__mro__ if each in BUILT_IN), None)
    if base is None:
        return None
    if base is tuple and type(getattr_static(cls, "_fields", None)) is tuple:
        return "namedtuple"
    # A container that counts its own items is lazy, or a view of items that are kept elsewhere.
    if base in (dict, list) and getattr_static(cls, "__len__") is not vars(base)["__len__"]:
        return None
    return BUILT_IN[base]
