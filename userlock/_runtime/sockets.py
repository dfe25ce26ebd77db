"""Waiting for a socket without reading it, so that the reading can be done under a mutex."""

import select
import sys
from collections.abc import Callable

from . import native

_READ = 1  # the event, in gevent's loop


def wait_for_input(descriptor: int, *, of_greenlets: bool) -> Callable[[int], object]:
    """A function that returns when there is something to read, or after so many milliseconds."""
    if of_greenlets:
        gevent_hub = sys.modules["gevent.hub"]

        def wait_in_hub(milliseconds: int) -> None:
            """gevent's `wait_read` does the same with a `Timeout`, which is slower."""
            hub = gevent_hub.get_hub()
            sleeper, loop = gevent_hub.Waiter(hub), hub.loop
            with loop.io(descriptor, _READ) as readable, loop.timer(milliseconds / 1000) as timer:
                readable.start(sleeper.switch, None)
                timer.start(sleeper.switch, None, update=True)
                sleeper.get()

        return wait_in_hub
    if native.is_patched_by_eventlet():  # which takes poll() away
        return lambda milliseconds: select.select([descriptor], [], [], milliseconds / 1000)
    poller = native.unpatched(select, "poll")()
    poller.register(descriptor, native.unpatched(select, "POLLIN"))
    wait: Callable[[int], object] = poller.poll
    return wait
