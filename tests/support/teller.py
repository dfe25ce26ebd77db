"""One process of a bank. It credits the wallet when told, and says how each credit ended."""

import json
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from userlock import AnswerLost, LockLost, Once

from .banks import BANKS
from .programs.talk import arguments, listen, say


def credit(bank, stop_at=None):
    def reached(point):
        if point == stop_at:
            say("stopped")
            os.kill(os.getpid(), signal.SIGSTOP)

    try:
        with bank.locks.hold(1024) as lease:
            bank.credit(reached=reached)
            return "degraded" if lease.degraded else "ok"
    except LockLost:
        return "refused"
    except (
        bank.errors.OperationalError
    ):  # the database's own answer to a write from an old snapshot
        return "failed"


def credit_many(bank, rounds):
    outcomes = [credit(bank) for _ in range(rounds)]
    bank.leave_thread()
    return outcomes


def buy_each(bank, keys, kill_at):
    def reached(point):
        if point == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def dumps(answer):
        reached("before the answer is kept")
        return json.dumps(answer)

    codec = SimpleNamespace(dumps=dumps, loads=json.loads)

    @bank.locks.guard(user=lambda key: 1024, once=Once("key", codec=codec))
    def buy(key):
        bank.credit(reached=reached)
        reached("after the commit")
        return "bought"

    for key in keys:
        try:
            yield buy(key)
        except (AnswerLost, LockLost, bank.errors.OperationalError) as error:
            yield type(error).__name__


def main(framework, url, isolation):
    logging.disable()
    say("ready")
    while order := listen():
        with BANKS[framework](url, isolation, order["lock"], **order.get("settings", {})) as bank:
            if "keys" in order:
                say([*buy_each(bank, order["keys"], order.get("kill_at"))])
            elif "threads" in order:
                with ThreadPoolExecutor(order["threads"]) as pool:
                    jobs = [pool.submit(credit_many, bank, 10) for _ in range(order["threads"])]
                    say([outcome for job in jobs for outcome in job.result()])
            else:
                say(credit(bank, order.get("stop_at")))


if __name__ == "__main__":
    main(*arguments)
