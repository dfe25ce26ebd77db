"""A signal handler waits for another thread's request, while the main thread reads for both."""

import signal
import threading

from talk import arguments, listen, say

from userlock import UserLock

locks = UserLock(arguments[0], redis_timeout=60)


def visit(number):
    with locks.hold(("KR", number)):
        pass


def run_a_request(*_):
    other = threading.Thread(target=visit, args=(2,))
    other.start()
    say("in the handler")
    other.join(20)
    say({"served": not other.is_alive()})


signal.signal(signal.SIGUSR1, run_a_request)
visit(1)
say("connected")
listen()
visit(1)
