"""Settings, checked where they are given."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from itertools import islice
from math import inf
from numbers import Real
from typing import Any, NamedTuple, TypeAlias, TypedDict

from ._errors import LockUsageError
from ._outage import Decision, Policy
from ._scope import Scope
from ._user import MAX_NAME_LENGTH, Name, name_text, quoted

Seconds: TypeAlias = float | timedelta | str

MIN_SECONDS = 0.001
MAX_SECONDS = 1e9  # keeps every expiry within what Redis, Lua and the system's timers can count
MAX_COUNT = 10**9  # as good as no limit, and Redis can be told it
MAX_RESOURCES = 64
MOST_RESOURCES_READ = 100_000  # with repeats; an iterable may be endless


class HoldOptions(TypedDict, total=False):
    """What one call may set for itself."""

    wait: Seconds
    lease: Seconds
    max_hold: Seconds | None
    max_waiters: int | str
    on_unavailable: Policy | str
    resources: Iterable[Name] | None
    shared: bool
    label: str | None


class Options(NamedTuple):
    """The checked settings of one hold."""

    wait: float
    lease: float
    max_hold: float  # infinite when the cap is lifted
    max_waiters: int
    on_unavailable: Policy
    resources: frozenset[str] | None = None
    shared: bool = False
    label: str = ""
    within: float = inf  # the seconds that the request has left, whatever its `wait`

    @property
    def scope(self) -> Scope:
        return Scope(self.resources, self.shared)


def check_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Turn options as people type them into fields of `Options`."""
    checked = {}
    for name, value in given.items():
        if name not in _CHECKS:
            raise LockUsageError(f"{name!r} is not an option; choose from {', '.join(_CHECKS)}")
        if name != "label" or value is not None:
            checked[name] = _CHECKS[name](name, value)
    return checked


def check_seconds(name: str, value: object, *, may_be_zero: bool = False) -> float:
    seconds = float("nan")
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real | Decimal | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            seconds = float(value)
    if MIN_SECONDS <= seconds <= MAX_SECONDS or (may_be_zero and seconds == 0):
        return seconds
    zero = "0, or " if may_be_zero else ""
    raise LockUsageError(
        f"{name} must be {zero}{MIN_SECONDS} to {MAX_SECONDS:,.0f} seconds, as a number or a "
        f"timedelta, not {quoted(value)}"
    )


def check_callable(name: str, value: object) -> None:
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise LockUsageError(f"{name} must be a blocking callable, not {quoted(value)}")


def _wait(name: str, value: object) -> float:
    return check_seconds(name, value, may_be_zero=True)


def _cap(name: str, value: object) -> float:
    return inf if value is None else check_seconds(name, value)


def check_count(name: str, value: object) -> int:
    if isinstance(value, int | str) and not isinstance(value, bool):
        with suppress(ValueError):
            if (count := int(value)) >= 0:
                return min(count, MAX_COUNT)
    raise LockUsageError(f"{name} must be a whole number, 0 or more, not {quoted(value)}")


def _policy(name: str, value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError):
            return Decision(value.strip().lower().replace("-", "_"))
    if isinstance(value, Decision):
        return value
    if callable(value):
        check_callable(name, value)
        return value
    raise LockUsageError(
        f"{name} must be a Decision, its name (fail_closed, fail_open, retry) or a hook, "
        f"not {quoted(value)}"
    )


def _resources(name: str, value: object) -> frozenset[str] | None:
    if value is None:
        return None
    if isinstance(value, Name | bytes | bytearray) or not isinstance(value, Iterable):
        raise LockUsageError(
            f"{name} must be a set of names such as {{'mail'}}, not {quoted(value)}"
        )
    given = list(islice(value, MOST_RESOURCES_READ + 1))
    if len(given) > MOST_RESOURCES_READ:
        raise LockUsageError(
            f"{name} must have 1 to {MAX_RESOURCES} names, and this has no end in sight"
        )
    names = frozenset(name_text(each, "a resource") for each in given)
    if not 0 < len(names) <= MAX_RESOURCES:
        raise LockUsageError(
            f"{name} must have 1 to {MAX_RESOURCES} names, not {len(names)}; "
            "leave it out to take the whole user"
        )
    return names


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise LockUsageError(f"{name} must be True or False, not {quoted(value)}")
    return value


def _label(name: str, value: object) -> str:
    if not isinstance(value, str) or len(value) > MAX_NAME_LENGTH:
        raise LockUsageError(f"{name} must be a str of at most {MAX_NAME_LENGTH} characters")
    return value


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "wait": _wait,
    "lease": check_seconds,
    "max_hold": _cap,
    "max_waiters": check_count,
    "on_unavailable": _policy,
    "resources": _resources,
    "shared": check_flag,
    "label": _label,
}
