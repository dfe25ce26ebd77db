"""The time zones that can be rebuilt exactly. Those of pytz and dateutil are not among them."""

import re
from datetime import timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

from .errors import Unsupported
from .names import find_imported

# `ZoneInfo` turns a key into a file's path, so stored text may only give what looks like one.
_KEY = re.compile(r"[A-Za-z][\w+-]{0,63}(/[A-Za-z][\w+-]{0,63}){0,3}", re.ASCII)


def describe_zone(zone: Any) -> tuple[Any, ...] | None:
    if zone is None:
        return None
    if type(zone) is timezone:
        return ("timezone", *zone.__getinitargs__())  # type: ignore[attr-defined]
    # A zone that was read from a file can have other rules than its key says.
    if type(zone) is ZoneInfo and zone.key and rebuild_zone(("zoneinfo", zone.key)) is zone:
        return ("zoneinfo", zone.key)
    if type(zone) is _pydantic_zone():
        return ("pydantic", zone.utcoffset(None))
    raise Unsupported(f"a time zone of the class {type(zone).__qualname__} can't be rebuilt")


def rebuild_zone(description: Any) -> Any:
    match description:
        case None:
            return None
        case ("timezone", offset, *name):
            return timezone(offset, *name)
        case ("zoneinfo", str(key)) if _KEY.fullmatch(key):
            try:
                return ZoneInfo(key)
            except (IsADirectoryError, KeyError, PermissionError):
                pass
        case ("pydantic", timedelta() as offset) if _pydantic_zone():
            return _pydantic_zone()(int(offset.total_seconds()))
    raise Unsupported("a time zone can't be found by its name")


def _pydantic_zone() -> Any:
    """The class of the zone that pydantic gives to every time that it parses with an offset."""
    return find_imported("pydantic_core._pydantic_core", "TzInfo")
