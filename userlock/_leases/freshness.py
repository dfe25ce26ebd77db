"""Has what was loaded before a lock read again under it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from .._runtime.finalizers import is_in_finalizer
from .._runtime.native import caller
from .lease import Lease
from .units import UnitOfWork, units_of_caller

MOST_MEMBERS = 100  # of one list or object, so that a hold's cost does not grow with its arguments
MOST_OBJECTS = 1000

_PLAIN = frozenset([str, bytes, int, float, bool, type(None), type, FunctionType, ModuleType])
_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType)
_on_arguments: list[Callable[[Sequence[Any]], Iterable[UnitOfWork]]] = []


def on_arguments(callback: Callable[[Sequence[Any]], Iterable[UnitOfWork]]) -> None:
    """Have `callback` called before a guard or a job takes its lock, to find an ORM's objects.

    It gets the handler's arguments and their attributes or items, two levels deep. It gives the
    `UnitOfWork` of each object that it knows, which another thread may have loaded.
    """
    _on_arguments.append(callback)


def borrow_units_in(arguments: Iterable[object]) -> set[UnitOfWork]:
    """They count as the caller's until `after_hold`, and still as their last user's too."""
    objects = _with_members(arguments) if _on_arguments else []
    found = [unit for callback in _on_arguments for unit in callback(objects)] if objects else []
    borrowed = {unit for unit in found if id(caller()) not in unit._borrower_ids}
    for unit in found:
        unit._borrower_ids.add(id(caller()))
        unit._add_to_context()
    return borrowed


def before_wait() -> None:
    for unit in units_of_caller():
        unit.before_wait()


def after_wait() -> None:
    for unit in units_of_caller():
        unit.after_wait()


def refresh(lease: Lease) -> None:
    """`lease` stands for the hold that has got its locks."""
    units = units_of_caller()
    for unit in units:
        unit._drop_snapshot()
    for unit in units:
        unit._refreshed_for = lease
        earlier = unit._users_lease
        if not (earlier and earlier._is_open and id(earlier._owner) == unit._user_id):
            unit._users_lease = lease
        unit.refresh()


def after_hold(leases: Sequence[Lease], borrowed: set[UnitOfWork]) -> None:
    """`leases` are those of a hold that ends. The first is the one that `refresh` was given."""
    if not leases or not ((units := units_of_caller()) or borrowed) or is_in_finalizer():
        return
    # A generator that the handler has returned may share the lock, and need what was expired.
    if set((lease := leases[0])._others()) <= {*leases}:
        for unit in units:
            if unit._users_lease is lease:
                unit._users_lease = None
            if unit._refreshed_for is lease:
                unit._refreshed_for = None
                unit.after_hold()
        for unit in borrowed:
            unit._borrower_ids.discard(id(lease._owner))
    borrowed.clear()  # or the hold would keep a dropped session alive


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
        with suppress(AttributeError):  # it is a proxy for an object that has none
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
