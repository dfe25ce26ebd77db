"""One process of the database studies: a read-modify-write request, kept safe in several ways."""

import itertools
import json
import sys
import threading
import time
from contextlib import nullcontext
from uuid import uuid4

from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from tests.support.banks import Wallet
from userlock import UserLock
from userlock.integrations.sqlalchemy import Database

from .roles import hear, say

WAYS = ["the lock alone", "checked commits", "SELECT … FOR UPDATE", "an advisory lock"]


def request_for(way, redis_url, url):
    engine = create_engine(url, pool_size=60, connect_args={"application_name": "bench"})
    database = Database(engine) if way == "checked commits" else None
    locks = UserLock(redis_url, region="KR", wait=60, database=database)

    def credit(user, meanwhile=lambda: None):
        with locks.hold(user) if way in WAYS[:2] else nullcontext():
            with Session(engine) as session, session.begin():
                if way == "an advisory lock":
                    session.execute(text("SELECT pg_advisory_xact_lock(:user)"), {"user": user})
                wallet = session.get(Wallet, user, with_for_update="FOR UPDATE" in way or None)
                meanwhile()
                wallet.gold += 1

    return credit


def repeat(credit, users, seconds):
    deadline, count = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        credit(next(users))
        count += 1
    return count


def alone(credit, seconds):
    users = itertools.cycle(range(200))
    repeat(credit, users, 0.7)
    say(seconds / repeat(credit, users, seconds))


def keyed(redis_url, url, seconds):
    """The seconds of a request without a key, with a new one, and with one that was used."""
    engine = create_engine(url)
    locks = UserLock(redis_url, region="KR", database=Database(engine))

    @locks.guard(user=lambda user, key: user, once=lambda user, key: key)
    def credit(user, key):
        with Session(engine) as session, session.begin():
            wallet = session.get(Wallet, user)
            wallet.gold += 1
            return {"gold": wallet.gold}

    used = []
    kinds = {
        "plain": ((user, None) for user in itertools.cycle(range(200))),
        "new": (used.append((n % 200, uuid4())) or used[-1] for n in itertools.count()),
        "replay": (used[n % len(used)] for n in itertools.count()),
    }
    for length in (0.4, seconds):
        times = {
            k: length / repeat(lambda call: credit(*call), calls, length)
            for k, calls in kinds.items()
        }
    say(times)


def rivals(credit, threads, seconds):
    counts = []
    work = lambda length: counts.append(repeat(credit, itertools.repeat(0), length))  # noqa: E731
    for length in (0.3, seconds):  # the first round opens the connections
        counts.clear()
        workers = [threading.Thread(target=work, args=(length,)) for _ in range(threads)]
        say("ready")
        hear()
        for step in (threading.Thread.start, threading.Thread.join):
            for worker in workers:
                step(worker)
    say(sum(counts))


def waiters(credit, count):
    def start_them():
        for _ in range(count):
            threading.Thread(target=credit, args=(0,), daemon=True).start()
        say("started")
        hear()

    credit(0, meanwhile=start_them)


if __name__ == "__main__":
    role, way, redis_url, url, *arguments = map(json.loads, sys.argv[1:])
    if role == "keyed":
        keyed(redis_url, url, *arguments)
    else:
        globals()[role](request_for(way, redis_url, url), *arguments)
