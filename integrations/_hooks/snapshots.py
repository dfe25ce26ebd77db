"""Remembers a value as it was loaded, to tell later whether the application has changed it."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

IMMUTABLE = frozenset(
    [str, int, bool, float, bytes, type(None), Decimal, UUID, date, datetime, time, timedelta]
)


def snapshot_of(value: object) -> object:
    """A value that can be changed in place is remembered as its text."""
    if type(value) in IMMUTABLE or isinstance(value, str | int):
        return value
    try:
        return (repr(value), repr(getattr(value, "__dict__", None)))
    except (RecursionError, ValueError):  # it is too deep or too large, and counts as changed
        return ()


def is_unchanged(value: object, snapshot: object) -> bool:
    if type(snapshot) is tuple:
        return bool(snapshot) and snapshot_of(value) == snapshot
    return value is snapshot or bool(value == snapshot)
