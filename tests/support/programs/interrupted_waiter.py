"""Waits for the user until Ctrl-C, then exits at once."""

import signal
import time

from talk import arguments

from userlock import UserLock
from userlock._runtime import native
from userlock._stores.waiters import waiters


def receive_the_signal():
    """The system may give a process's signal to any of its threads."""
    while not any(each.is_asleep for each in waiters.get().values()):
        native.unpatched(time, "sleep")(0.002)
    native.unpatched(time, "sleep")(0.2)  # from the flag to the system call
    signal.pthread_kill(native.thread_id(), signal.SIGINT)


signal.signal(signal.SIGINT, signal.default_int_handler)
if arguments[1:] == ["in another thread"]:
    native.start_thread(receive_the_signal)
try:
    with UserLock(arguments[0]).hold(("KR", 1024), wait=60):
        raise SystemExit(1)
except KeyboardInterrupt:
    pass
