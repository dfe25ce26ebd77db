"""How strictly the lock is applied, for rolling it out on a live site."""

from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import TypeAlias

from ._errors import LockUsageError
from ._log import log_sparingly
from ._options import check_callable
from ._user import User


class Mode(StrEnum):
    """What the lock does to a request. A member equals its name in lower case."""

    ENFORCE = "enforce"
    """A request waits for its user's lock, and a conflicting commit is refused."""
    OBSERVE = "observe"
    """A request takes the lock if that is free, and otherwise runs at once and is reported."""
    OFF = "off"
    """A request runs at once, and sends nothing to Redis."""


ModeHook: TypeAlias = Callable[[User, str], Mode | str | None]


def check_mode(given: object) -> Mode | ModeHook:
    if mode := _named(given):
        return mode
    if not callable(given):
        raise LockUsageError(f"mode must be enforce, observe, off or a hook, not {given!r}")
    check_callable("mode", given)
    return given


def ask(hook: ModeHook, user: User, label: str) -> Mode:
    try:
        answer = hook(user, label)
    except Exception:
        log_sparingly("the mode hook raised; enforcing", exc_info=True)
        return Mode.ENFORCE
    if (mode := _named(answer)) is None and answer is not None:
        log_sparingly("the mode hook returned %r, which is no mode; enforcing", answer)
    return mode or Mode.ENFORCE


def raise_if_enforcing(mode: Mode, error: LockUsageError) -> None:
    """In the other modes a handler must work as it did without the lock, so this only logs."""
    if mode is Mode.ENFORCE:
        raise error
    log_sparingly("enforcing would fail this request: %s", error)


def _named(name: object) -> Mode | None:
    with suppress(ValueError):
        return Mode(name.strip().lower()) if isinstance(name, str) else None
    return None
