"""Has what was loaded before a lock read again under it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from .units import units_of_caller

MOST_MEMBERS = 100  # of one list or object, so that a hold's cost does not grow with its arguments
MOST_OBJECTS = 1000

_PLAIN = frozenset([str, bytes, int, float, bool, type(None), type, FunctionType, ModuleType])
_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType)
_on_arguments: list[Callable[[Sequence[Any]], object]] = []


def on_arguments(callback: Callable[[Sequence[Any]], object]) -> None:
    """Have `callback` called before a guard or a job takes its lock, to find an ORM's objects.

    It gets the handler's arguments and their attributes or items, two levels deep. It should call
    `use` on the `UnitOfWork` of each object that it knows, which another thread may have loaded.
    """
    _on_arguments.append(callback)


def find_units_in(arguments: Iterable[object]) -> None:
    if _on_arguments and (objects := _with_members(arguments)):
        for callback in _on_arguments:
            callback(objects)


def before_wait() -> None:
    for unit in units_of_caller():
        unit.before_wait()


def after_wait() -> None:
    for unit in units_of_caller():
        unit.after_wait()


def refresh() -> None:
    units = units_of_caller()
    for unit in units:
        unit._drop_snapshot()
    for unit in units:
        unit.refresh()


def note_unlocked(*, is_refused: bool) -> None:
    for unit in units_of_caller():
        unit.note_unlocked(is_refused=is_refused)


def _with_members(arguments: Iterable[object]) -> list[object]:
    found = {id(each): each for each in arguments if type(each) not in _PLAIN}
    level = [*found.values()]
    for _ in range(2):
        members = [each for owner in level for each in _members_of(owner)]
        new = {id(each): each for each in members if type(each) not in _PLAIN}
        level = [each for key, each in new.items() if key not in found][:MOST_OBJECTS]
        found |= {id(each): each for each in level}
    return [*found.values()]


def _members_of(owner: Any) -> list[object]:
    """It runs none of the object's own code, which could load what is lazy, or fail."""
    items, dictionary, slots = _layout_of(type(owner))  # type: ignore[arg-type]
    members = [*islice(items(owner), MOST_MEMBERS)] if items else []
    if dictionary is not None:
        members += islice(dictionary.__get__(owner).values(), MOST_MEMBERS)
    for slot in slots:
        with suppress(AttributeError):  # it is not set
            members.append(slot.__get__(owner))
    return members


@lru_cache(maxsize=1024)
def _layout_of(kind: type) -> tuple[Any, Any, list[Any]]:
    """How to list an object's items, and the descriptors of its dictionary and its slots."""
    containers: dict[type, Any] = {c: c.__iter__ for c in (list, tuple, set, frozenset)}
    containers[dict] = dict.values
    items = next((each for base, each in containers.items() if issubclass(kind, base)), None)
    bases = [vars(base) for base in kind.__mro__]
    dictionaries = [b["__dict__"] for b in bases if type(b.get("__dict__")) in _DESCRIPTORS]
    slots = [each for base in bases if base.get("__slots__") for each in base.values()]
    slots = [each for each in slots if type(each) is MemberDescriptorType]
    return items, next(iter(dictionaries), None), slots
