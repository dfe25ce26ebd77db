"""Remembers which sessions or connections the running thread or greenlet has used."""

import threading
import weakref
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")

_LAST_USER = "_userlock_last_user"


class UsedByCaller(Generic[T]):
    def __init__(self, name: str) -> None:
        self._used: ContextVar[tuple[weakref.ref[T], ...]] = ContextVar(name, default=())

    def add(self, used: T) -> None:
        vars(used)[_LAST_USER] = threading.get_ident()
        others = [each for each in self._used.get() if each() not in (None, used)]
        self._used.set((*others, weakref.ref(used)))

    def alive(self) -> list[T]:
        # A context can be copied to another thread, and an object can be handed to one.
        caller = threading.get_ident()
        return [
            each
            for reference in self._used.get()
            if (each := reference()) is not None and vars(each)[_LAST_USER] == caller
        ]
