"""Clients that send transfers, and repeat each under the same key until it is answered."""

import itertools
import json
import random
import socket
import threading
import time
from contextlib import suppress

from .settings import ACCOUNTS, ACCOUNTS_PER_USER, USERS, owner_of

TIMEOUT = 1.5  # less than a slow hold or a pause, so a repeat can meet its own first try
PATIENT_TIMEOUT = 6
TO_ANOTHER_USER = 0.1
SLOW = 0.01
CLAIMED = 0.3  # of the transfers, where the bank has `claim_first`
REPLY_LOST = 0.05


class Clients:
    """Each user has one at each worker. A repeat goes to the next worker."""

    def __init__(self, addresses, history, seed, *, has_claims):
        self._addresses, self._history, self._seed = addresses, history, seed
        self._claimed = CLAIMED if has_claims else 0
        self._is_sending = self._is_retrying = True
        self._threads = []

    def __enter__(self):
        for user, worker in itertools.product(range(USERS), range(len(self._addresses))):
            self._spawn(self._keep_sending, user, worker)
        return self

    def __exit__(self, *_):
        self._is_sending = self._is_retrying = False
        for thread in self._threads:
            thread.join()

    def drain(self):
        """Send nothing new. Returns whether every request has had its answer."""
        self._is_sending = False
        return not any(thread.is_alive() for thread in self._threads)

    def send_one(self, user, seconds):
        """Returns its key, and the thread that sends it. Each try reads `seconds` anew.

        Two in three are patient. If the repeat commits first, the receipt refuses the first try,
        and so the check of versions would not be put to the test.
        """
        timeout = PATIENT_TIMEOUT if len(self._threads) % 3 else TIMEOUT
        chance = random.Random(f"{self._seed}/{(key := f'aimed-{len(self._threads)}')}")
        transfer = _new_transfer(key, user, chance, to_another_user=0)
        worker = chance.randrange(len(self._addresses))
        return key, self._spawn(self._deliver, transfer, worker, chance, lambda _: seconds, timeout)

    def _spawn(self, function, *arguments):
        self._threads.append(thread := threading.Thread(target=function, args=arguments))
        thread.start()
        return thread

    def _keep_sending(self, user, worker):
        for number in itertools.takewhile(lambda _: self._is_sending, itertools.count()):
            chance = random.Random(f"{self._seed}/{(key := f'{user}-{worker}-{number}')}")
            transfer = _new_transfer(key, user, chance, TO_ANOTHER_USER)
            self._deliver(transfer, worker, chance, _usual_seconds, TIMEOUT)
            time.sleep(chance.uniform(0, 0.6))

    def _deliver(self, transfer, worker, chance, seconds_for, timeout):
        transfer["payment"] = "claim_first" if chance.random() < self._claimed else "plain"
        self._history.note("sent", **transfer)
        while self._is_retrying:
            request = {"transfer": transfer, "seconds": seconds_for(chance)}
            if (answer := self._ask(worker, request, timeout)) is not None:
                self._history.note("acknowledged", key=transfer["key"], line=answer)
                if chance.random() >= REPLY_LOST:
                    return
            worker = (worker + 1) % len(self._addresses)
            time.sleep(chance.uniform(0.1, 0.4))

    def _ask(self, worker, request, timeout):
        with suppress(OSError), socket.create_connection(self._addresses[worker], timeout) as line:
            line.sendall(json.dumps(request).encode() + b"\n")
            return json.loads(line.recv(4096) or "null")
        return None


def _new_transfer(key, user, chance, to_another_user):
    source = user * ACCOUNTS_PER_USER + chance.randrange(ACCOUNTS_PER_USER)
    is_own = chance.random() >= to_another_user
    targets = [n for n in range(ACCOUNTS) if n != source and (owner_of(n) == user) == is_own]
    target, amount = chance.choice(targets), chance.randint(1, 1000)
    return {"key": key, "source": source, "target": target, "amount": amount}


def _usual_seconds(chance):
    before = chance.uniform(0.5, 2.5) if chance.random() < SLOW else chance.uniform(0.03, 0.15)
    return {"before_commit": before, "after_commit": chance.uniform(0, 0.02)}
