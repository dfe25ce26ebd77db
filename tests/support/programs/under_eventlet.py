"""Ten green threads add gold. Says the total, or the error that they met."""

import importlib
import logging
import warnings

from talk import arguments, say

url, order = arguments
warnings.simplefilter("ignore")
eventlet = importlib.import_module("eventlet")
if order == "import, patch":
    importlib.import_module("userlock")
eventlet.monkey_patch(os=False)
userlock = importlib.import_module("userlock")
locks, gold, errors = userlock.UserLock(url), 0, []
logging.getLogger("userlock").addFilter(lambda record: errors.append(record.getMessage()))


def add_one(_):
    global gold
    with locks.hold(("KR", 1024)):
        before = gold
        eventlet.sleep(0.02)
        gold = before + 1


try:
    list(eventlet.GreenPool().imap(add_one, range(10)))
    say(errors or gold)
except userlock.LockUsageError as error:
    say(str(error))
