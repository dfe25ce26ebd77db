"""State that belongs to one process, so that a forked child starts afresh."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# Keyed by pid, because a server that forks from C (uWSGI) may skip Python's fork hooks.
_ids: dict[int, str] = {}
os.register_at_fork(after_in_child=_ids.clear)


def process_id() -> str:
    """A name for this process that no other has, on any host."""
    pid = os.getpid()
    return _ids.get(pid) or _ids.setdefault(pid, os.urandom(8).hex())


class PerProcess(Generic[T]):
    """One value for each process, made on first use. A spare made in a race is dropped."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[str, T] = {}

    def get(self) -> T:
        process = process_id()
        if process not in self._values:
            self._values.setdefault(process, self._make())
        return self._values[process]
