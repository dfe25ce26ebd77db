"""Chooses the multiplexer, and so the connection to a server, that each thread uses."""

import sys
import weakref
from collections.abc import Callable
from functools import partial

from ...._runtime import native
from ...._runtime.mutex import synchronized
from .greeting import Greet
from .multiplexer import Multiplexer
from .server import Server


class Multiplexers:
    """One multiplexer for all the application's threads, with two exceptions.

    Under gevent's patch each thread has its own, since its greenlets wait in its own hub. So has
    each of our background threads, so that a renewal never waits behind a request.
    """

    def __init__(
        self, server: Server, greet: Greet | None, should_reconnect: Callable[[], bool]
    ) -> None:
        self._new = partial(Multiplexer, server, greet, should_reconnect=should_reconnect)
        self._shared = self._new()
        self._of_thread = native.new_thread_local()  # a multiplexer in here ends with its thread
        self._all = [weakref.ref(self._shared)]
        self._mutex = native.new_reentrant_lock()
        self._closed = False

    def for_caller(self) -> Multiplexer:
        on_end = native.this_thread.__dict__.get("on_end")
        if on_end is None and "gevent.monkey" not in sys.modules:
            return self._shared
        own: Multiplexer | None = self._of_thread.__dict__.get("multiplexer")
        if own is None:
            if on_end is None and not native.is_patched():
                return self._shared
            own = self._new(of_greenlets=on_end is None)
            if on_end is not None:
                on_end.append(own.close)
            self._remember(own)
            if self._closed:
                own.close()
            self._of_thread.multiplexer = own
        return own

    def close(self) -> None:
        self._closed = True
        for reference in self._all:
            if multiplexer := reference():
                multiplexer.close()

    @synchronized
    def _remember(self, multiplexer: Multiplexer) -> None:
        self._all = [*[each for each in self._all if each()], weakref.ref(multiplexer)]
