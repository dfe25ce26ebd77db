"""Interrupts its own holds with a real signal, at random moments. Says how often it did."""

import faulthandler
import random
import signal
import sys

from talk import arguments, say

from userlock import UserLock


class Interrupt(BaseException):
    pass


def interrupt(number, frame):
    if frame.f_globals["__name__"].startswith("userlock"):
        raise Interrupt


faulthandler.dump_traceback_later(40, exit=True)
sys.unraisablehook = lambda _: None  # some land in a finalizer
signal.signal(signal.SIGALRM, interrupt)
chance, count = random.Random(1), 0
with UserLock(arguments[0]) as locks:
    for number in range(3000):
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 3e-4))
            with locks.hold(("KR", number)):
                pass
        except Interrupt:
            count += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    with locks.hold(("US", 1)) as lease:
        say(count if lease.locked else 0)
