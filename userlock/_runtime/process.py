"""State that belongs to one process, so that a forked child starts afresh."""

import os
from collections.abc import Callable
from os import getpid
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Process:
    """`process.pid == getpid()` says whether this is still the running one."""

    __slots__ = ("pid",)

    def __init__(self) -> None:
        self.pid = getpid()


# Keyed by pid, because a server that forks from C (uWSGI) may skip Python's fork hooks.
_processes: dict[int, Process] = {}


def this_process() -> Process:
    return _processes.get(getpid()) or _processes.setdefault(getpid(), Process())


def _disown_ancestors() -> None:
    while _processes:
        _processes.popitem()[1].pid = -1  # a descendant could be given the same one


os.register_at_fork(after_in_child=_disown_ancestors)


class PerProcess(Generic[T]):
    """One value for each process, made on first use. A spare made in a race is dropped."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[Process, T] = {}
        self._latest: tuple[Process | None, Any] = (None, None)

    def get(self) -> T:
        value: T
        process, value = self._latest
        if process is None or process.pid != getpid():
            process = this_process()
            if process not in self._values:
                self._values.setdefault(process, self._make())
            self._latest = _, value = process, self._values[process]
        return value
