"""One process of the database studies: a read-modify-write request, kept safe in several ways."""

import itertools
import json
import sys
import threading
import time
from contextlib import nullcontext
from uuid import uuid4

from sqlalchemy import create_engine, select, text
from sqlalchemy.orm import Session

from userlock import UserLock
from userlock.integrations.sqlalchemy import Database

from .lines import hear, say, time_on_demand
from .models import USERS, Wallet

WAYS = ["The lock alone", "Checked commits", "`SELECT … FOR UPDATE`", "An advisory lock"]
LOCK_ALONE, CHECKED, FOR_UPDATE, ADVISORY = WAYS


class Bank:
    def __init__(self, way, redis_url, url):
        self._way = way
        self._engine = create_engine(url, pool_size=60, connect_args={"application_name": "bench"})
        database = Database(self._engine) if way == CHECKED else None
        self._locks = UserLock(redis_url, region="KR", wait=60, database=database)

    def credit(self, user, meanwhile=lambda: None):
        with self._locks.hold(user) if self._way in (LOCK_ALONE, CHECKED) else nullcontext():
            with Session(self._engine) as session, session.begin():
                if self._way == ADVISORY:
                    session.execute(text("SELECT pg_advisory_xact_lock(:user)"), {"user": user})
                wallet = session.get(Wallet, user, with_for_update=self._way == FOR_UPDATE or None)
                meanwhile()
                wallet.gold += 1

    def credit_everybody(self, users=USERS):
        """One transaction, which loads every wallet before it takes the first lock."""
        with Session(self._engine) as session, session.begin():
            for wallet in session.scalars(select(Wallet).order_by(Wallet.id).limit(users)).all():
                with self._locks.hold(wallet.id):
                    wallet.gold += 1

    def credit_each(self, users=USERS):
        """One transaction, which loads and flushes each wallet under its lock."""
        with Session(self._engine) as session, session.begin():
            for user in range(users):
                with self._locks.hold(user):
                    session.get(Wallet, user).gold += 1
                    session.flush()

    def alone(self):
        users = itertools.cycle(range(200))
        time_on_demand(lambda: self.credit(next(users)))

    def batch(self, name):
        getattr(self, name)(10)
        started = time.perf_counter()
        getattr(self, name)()
        say(time.perf_counter() - started)

    def keyed(self, kind):
        @self._locks.guard(user=lambda user, key: user, once=lambda user, key: key)
        def credit(user, key):
            with Session(self._engine) as session, session.begin():
                wallet = session.get(Wallet, user)
                wallet.gold += 1
                return {"gold": wallet.gold}

        users = itertools.cycle(range(20))
        key = {"none": lambda: None, "new": uuid4, "used": lambda: "used"}[kind]
        time_on_demand(lambda: credit(next(users), key()))

    def rivals(self, threads):
        """Each time that it is told some seconds, it says how many requests it served in them."""

        def work(deadline):
            while time.monotonic() < deadline:
                self.credit(0)
                served.append(None)

        self.credit(0)
        while seconds := hear():
            served, deadline = [], time.monotonic() + seconds
            workers = [threading.Thread(target=work, args=[deadline]) for _ in range(threads)]
            for step in (threading.Thread.start, threading.Thread.join):
                for worker in workers:
                    step(worker)
            say(len(served))

    def waiters(self, count):
        def start_them():
            for _ in range(count):
                threading.Thread(target=self.credit, args=(0,), daemon=True).start()
            say("started")
            hear()

        self.credit(0, meanwhile=start_them)


if __name__ == "__main__":
    role, way, redis_url, url, *arguments = map(json.loads, sys.argv[1:])
    getattr(Bank(way, redis_url, url), role)(*arguments)
