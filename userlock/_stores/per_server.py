"""One background worker for each server, so that a frozen server delays no other's work."""

from collections.abc import Callable
from typing import Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=_Closable)


class PerServer(dict[str, T]):
    """Makes each on first use. A worker starts no thread until it has work, so a spare is free."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._closed = False

    def __missing__(self, server: str) -> T:
        worker = self.setdefault(server, self._make())
        if self._closed:
            worker.close()
        return worker

    def close(self) -> None:
        self._closed = True
        for worker in self.copy().values():
            worker.close()
