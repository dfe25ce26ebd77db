"""`UserLock.unchecked`: a block whose transactions commit without a check."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_unchecked = ContextVar("userlock.unchecked", default=False)


@contextmanager
def unchecked() -> Iterator[None]:
    outer = _is_unchecked.set(True)
    try:
        yield
    finally:
        _is_unchecked.reset(outer)
        # On Python 3.11, a finalizer that reads it during the reset leaves True in its cache.
        _is_unchecked.set(outer.old_value is True)


def is_in_unchecked() -> bool:
    return _is_unchecked.get()
