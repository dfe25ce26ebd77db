"""Remembers which sessions or connections the running thread or greenlet has used."""

import threading
import weakref
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class UsedByCaller(Generic[T]):
    def __init__(self, name: str) -> None:
        self._used: ContextVar[tuple[weakref.ref[T], ...]] = ContextVar(name, default=())
        # A context can be copied to another thread, and an object can be handed to one.
        self._last_user: weakref.WeakKeyDictionary[T, int] = weakref.WeakKeyDictionary()

    def add(self, used: T) -> None:
        self._last_user[used] = threading.get_ident()
        others = [each for each in self._used.get() if each() is not None and each() is not used]
        self._used.set((*others, weakref.ref(used)))

    def alive(self) -> list[T]:
        alive = [each for reference in self._used.get() if (each := reference()) is not None]
        return [each for each in alive if self._last_user.get(each) == threading.get_ident()]
