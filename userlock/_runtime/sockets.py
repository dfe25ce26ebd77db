"""Waiting for a socket without reading it, so that the reading can be done under a mutex."""

import select
import sys
from collections.abc import Callable
from contextlib import suppress

from . import native


class _NothingCame(Exception):
    """Ours alone, so that a caller's own `gevent.Timeout` is never taken for it."""


def wait_for_input(descriptor: int, *, of_greenlets: bool) -> Callable[[float], object]:
    """A function that returns when there is something to read, or after so many seconds."""
    if of_greenlets:
        wait_read = sys.modules["gevent.socket"].wait_read

        def wait_in_hub(seconds: float) -> None:
            with suppress(_NothingCame):
                wait_read(descriptor, seconds, _NothingCame)

        return wait_in_hub
    if native.is_patched_by_eventlet():  # which takes poll() away
        return lambda seconds: select.select([descriptor], [], [], seconds)
    poller = native.unpatched(select, "poll")()
    poller.register(descriptor, native.unpatched(select, "POLLIN"))
    return lambda seconds: poller.poll(seconds * 1000)
