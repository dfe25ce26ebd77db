"""Has a gevent hub make calls for other threads.

gevent's `run_callback_threadsafe` raises libev's count of active watchers from the calling thread,
while the hub's thread may be changing that count without the GIL. Once a step is lost, the hub can
think that it has nothing left to do, and raise `LoopExit` in the application.
"""

from collections import deque
from collections.abc import Callable
from typing import Any


class Inbox:
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._calls: deque[tuple[Any, ...]] = deque()
        self._signal = loop.async_(ref=False)
        self._signal.start(self._pass_on)

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """Any thread may call this. It does nothing once the hub has ended."""
        if self._loop.ptr:
            self._calls.append((function, *arguments))
            self._signal.send()

    def close(self) -> None:
        self._signal.close()

    def _pass_on(self) -> None:
        while self._calls:
            self._loop.run_callback(*self._calls[0])
            self._calls.popleft()  # only now, as an interrupt must not lose a wake-up


def inbox_of(hub: Any) -> Inbox:
    """The first call for a hub must come from that hub's own thread."""
    if "userlock_inbox" not in vars(hub):
        hub.userlock_inbox = Inbox(hub.loop)
    inbox: Inbox = hub.userlock_inbox
    return inbox
