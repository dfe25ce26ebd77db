"""Waits for the user until Ctrl-C, then exits at once."""

import signal

from talk import arguments

from userlock import UserLock

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with UserLock(arguments[0]).hold(("KR", 1024), wait=60):
        raise SystemExit(1)
except KeyboardInterrupt:
    pass
