"""`@read_only` and `@locking`: notes on a handler, for whatever wraps it."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar, Unpack

from .._errors import LockUsageError
from .._once import Once, to_once
from .._options import HoldOptions, check_callable, check_options
from .._user import UserLike

T = TypeVar("T")

Also: TypeAlias = Callable[..., Iterable[UserLike]] | str
OnceLike: TypeAlias = Once | Callable[..., object] | str

ATTRIBUTE = "__userlock__"


class Marker(NamedTuple):
    read_only: bool
    options: Mapping[str, Any]
    also: tuple[Also, ...]
    once: Once | None = None


UNMARKED = Marker(read_only=False, options={}, also=())


def read_only(handler: T) -> T:
    """Mark a function or class so that guards and adapters run it without the lock.

    It may then see another request's work half done. The handler is returned as it is. One that is
    marked with `locking` too raises `LockUsageError`.
    """
    return _mark(handler, UNMARKED._replace(read_only=True))


def locking(
    *, also: Also | None = None, once: OnceLike | None = None, **options: Unpack[HoldOptions]
) -> Callable[[T], T]:
    """Mark a function or class with options that win over those of its guard or adapter.

    The marker takes no lock by itself. `also` gives a list of further users to lock: it names one
    of the handler's parameters, or is a function that is called with the handler's arguments.
    `once` gives a key in the same way, or is a `Once`. The other options are those of
    `UserLock.hold`. A wrong option raises `LockUsageError`.
    """
    marker = new_marker(also, once, options)
    return lambda handler: _mark(handler, marker)


def new_marker(also: Also | None, once: OnceLike | None, options: HoldOptions) -> Marker:
    check_source("also", also)
    return Marker(False, check_options(options), () if also is None else (also,), to_once(once))


def marker_of(handler: object) -> Marker:
    """The marker on a handler, or on the class of a callable object. Never a base class's."""
    if type(handler) is Marker:
        return handler
    for holder in (handler, type(handler)):
        marker: Marker | None = getattr(holder, "__dict__", {}).get(ATTRIBUTE)
        if marker is not None:
            return marker
    return marker_of(handler.func) if isinstance(handler, partial) else UNMARKED


def check_source(name: str, source: object) -> None:
    """`user=` and `also=` each name a parameter, or are called with the handler's arguments."""
    if source is not None and not isinstance(source, str):
        check_callable(name, source)


def _mark(handler: T, marker: Marker) -> T:
    target = handler.__func__ if isinstance(handler, staticmethod | classmethod) else handler
    if not callable(target):
        raise LockUsageError(f"only a function or a class can be marked, not {handler!r}")
    earlier: Marker | None = getattr(target, "__dict__", {}).get(ATTRIBUTE)
    if earlier is not None:
        if earlier.read_only != marker.read_only:
            raise LockUsageError(f"{handler!r} can't be both @read_only and @locking")
        options = {**earlier.options, **marker.options}
        marker = Marker(
            marker.read_only, options, earlier.also + marker.also, marker.once or earlier.once
        )
    try:
        setattr(target, ATTRIBUTE, marker)
    except (AttributeError, TypeError):
        raise LockUsageError(f"{handler!r} can't be marked; mark its function instead") from None
    return handler
