"""Remembers a value as it was loaded, to tell later what the application has changed in it."""

import pickle
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

IMMUTABLE = frozenset(
    [str, int, bool, float, bytes, type(None), Decimal, UUID, date, datetime, time, timedelta]
)
_MISSING = object()


def snapshot_of(value: object, *, is_loaded: bool = False) -> object:
    """A value that can be changed in place is remembered as a tuple, with its pickle.

    `is_loaded` says that the library has made the value, so nothing else of the application's is
    that same object. The tuple is a plain one, as other programs may read it from a cache.
    """
    if type(value) in IMMUTABLE or isinstance(value, str | int):
        return value
    try:
        return (pickle.dumps(_untracked(value)), value if is_loaded else None)
    except Exception:  # it can't be pickled, and so counts as changed
        return ()


def snapshot_after_save(value: object, earlier: object) -> object:
    return snapshot_of(value, is_loaded=_is_loaded(value, earlier))


def as_loaded(value: object, snapshot: Any) -> object:
    """The same snapshot, for a value that the library has made."""
    return (snapshot[0], value) if type(snapshot) is tuple and snapshot else snapshot


def value_in(snapshot: Any) -> Any:
    """A copy of the value that was remembered. Only this process's own pickles come here."""
    return snapshot if type(snapshot) is not tuple else pickle.loads(snapshot[0])


def is_unchanged(value: object, snapshot: Any) -> bool:
    if type(snapshot) is not tuple:
        return _is_equal(value, snapshot)
    if not snapshot:
        return False
    # Equal values can have different pickles, as when a dict's keys are in another order.
    is_same_pickle = snapshot_of(value) == (snapshot[0], None)
    return is_same_pickle or _is_equal(value, value_in(snapshot))


def merged(value: Any, snapshot: Any, fresh: Any) -> tuple[Any, object]:
    """The stored value `fresh` with the application's unsaved changes, and the next snapshot.

    A container stays the same object where it can, since the caller may have it in a variable.
    """
    if snapshot == () or is_unchanged(fresh, snapshot):
        return value, snapshot
    stored: Any = snapshot_of(fresh)
    if is_loaded := _is_loaded(value, snapshot):
        value = _merged_in_place(value, value_in(snapshot), fresh)
    elif is_loaded := is_unchanged(value, snapshot):
        value = fresh
    return value, as_loaded(value, stored) if is_loaded else stored


def _merged_in_place(value: Any, loaded: Any, fresh: Any) -> Any:
    """It uses the base types' methods, as an ORM's own would mark the value as changed."""
    if all(isinstance(each, dict) for each in (value, loaded, fresh)):
        for key in {**value, **fresh}:
            each = _merged_in_place(*[dict.get(d, key, _MISSING) for d in (value, loaded, fresh)])
            if each is _MISSING:
                dict.pop(value, key, None)
            else:
                dict.__setitem__(value, key, each)
    elif _is_equal(value, loaded) and not _is_equal(value, fresh):
        if isinstance(value, list) and isinstance(fresh, list):
            list.__setitem__(value, slice(None), fresh)
        elif isinstance(value, set) and isinstance(fresh, set):
            set.symmetric_difference_update(value, {*value} ^ {*fresh})
        else:
            return fresh
    return value


def _is_loaded(value: object, snapshot: Any) -> bool:
    return type(snapshot) is tuple and len(snapshot) == 2 and snapshot[1] is value


def _untracked(value: Any) -> object:
    """An ORM's own kind of container may refer to the object that it belongs to."""
    kind = next((each for each in (dict, list, set) if isinstance(value, each)), None)
    return value if kind in (None, type(value)) else kind(value)


def _is_equal(first: object, second: object) -> bool:
    try:
        return first is second or (first == second) is True
    except (ValueError, RecursionError):  # it has an array inside, or is too deep
        return False
