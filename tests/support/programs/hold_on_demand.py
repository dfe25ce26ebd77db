"""Takes the user, tells of its lease, and leaves, each when told to. 0.2 runs this too."""

import time
from contextlib import ExitStack

from talk import arguments, listen, say

from userlock import UserLock, UserLockError

url, settings = arguments
events = []
locks = UserLock(url, on_event=lambda e: events.append([e.kind, time.monotonic()]), **settings)

say("ready")
with ExitStack() as stack:
    while order := listen():
        if order == "enter":
            try:
                lease = stack.enter_context(locks.hold(("KR", 1024)))
            except UserLockError as error:
                say(type(error).__name__)
                continue
        elif order == "leave":
            stack.close()
        say({"locked": lease.locked, "lost": lease.lost, "fence": lease.fence, "at": dict(events)})
