"""Runs the application's own code for one of our threads.

gevent's patched locks lose wake-ups when native threads contend for them, and every log handler has
one. A thread of ours, or a request's greenlet, would then wait for ever. So under the patch such
code runs in the application's hub.
"""

from collections.abc import Callable

from . import native
from .parker import ThreadParker

HUB_PATIENCE = 0.5


def call_in_application(function: Callable[..., object], *arguments: object) -> None:
    """Call it and wait. While the hub is blocked, and so takes no lock, call it right here."""
    hub = native.application_hub()
    if hub is None:
        function(*arguments)
        return
    # This stays filled until the hub runs, so a blocked hub is waited for only once.
    unseen: list[object] = native.this_thread.__dict__.setdefault("unseen_by_hub", [])
    claim, parker = native.new_lock(), ThreadParker()
    outcome: list[BaseException | None] = []

    def call_in_hub() -> None:
        unseen.clear()
        if not claim.acquire(blocking=False):
            return
        try:
            function(*arguments)
            outcome.append(None)
        except BaseException as error:  # gevent would end the process on a SystemExit
            outcome.append(error)
            if isinstance(error, KeyboardInterrupt):
                raise
        finally:
            parker.unpark()

    if not unseen:
        unseen.append(function)
        native.spawn_in(hub, call_in_hub)
        parker.park(HUB_PATIENCE)
    if claim.acquire(blocking=False):
        function(*arguments)
        return
    while not outcome and hub.loop is not None:
        parker.park(HUB_PATIENCE)
    if outcome and outcome[0] is not None:
        raise outcome[0]
