"""Clients and workers on one set-up, while one fault follows another."""

import random
import signal
import time
from contextlib import ExitStack
from functools import partial
from math import inf

import psycopg

from tests.support.databases import Postgres

from .clients import Clients
from .history import History
from .network import Network
from .settings import HOSTS, LONG_FAULT, USERS
from .waiting import wait_for
from .workers import Workers

COMMON_FAULTS = (
    *("partition", "pause_holder", "kill_holder", "kill_after_commit"),
    *("restart_database", "close_idle", "silence_idle"),
)


class Campaign:
    def __init__(self, folder, seed):
        self._folder = folder  # for the history and the servers' logs
        self._history = History(folder / "history.jsonl")
        self._events_seen = 0
        self._seed = seed
        self._chance = random.Random(seed)

    def run(self, setup_class, faults, *, is_checked, breakage=None):
        """Returns the history, whose last event is what the database holds."""
        with ExitStack() as stack:
            self._postgres = stack.enter_context(Postgres("shared_buffers=16MB"))
            self._network = Network()
            setup = self._setup = setup_class(self._folder, self._network)
            stack.enter_context(setup.fleet)
            facts = {"store": setup.kind, "replicas": setup.replicas, "followers": setup.followers}
            self._history.note("setup", is_checked=is_checked, is_mixed=setup.is_mixed, **facts)
            setup.settle()
            self._failovers, self._span_start = setup.failovers(), time.monotonic()

            # 0.2 has no claims, and a claim would hide a broken receipt.
            has_claims = is_checked and not setup.is_mixed and not breakage
            uses = {"is_checked": is_checked, "has_claims": has_claims}
            with self._new_workers(uses, breakage) as self._workers:
                arguments = (self._workers.addresses, self._history, self._seed)
                with Clients(*arguments, has_claims=has_claims) as self._clients:
                    self._recover("none")
                    for fault in faults:
                        self._inflict(fault)
                        self._recover(fault)
                    self._wait_for("every request's answer", self._clients.drain)
                    self._wait_for("every block's end", self._is_idle)
                    self._end_span("none")
            with self._database() as database:
                accounts = database.execute("SELECT id, gold FROM accounts").fetchall()
                ledger = database.execute("SELECT * FROM ledger").fetchall()
        self._history.note("books", accounts=accounts, ledger=ledger)
        return self._history.read()

    def partition(self, primary, aim):
        self._network.cut = {(aim(), primary.port)}
        time.sleep(LONG_FAULT)
        self._network.cut = set()

    def pause_holder(self, _, aim):
        self._workers.signal(host := aim(), signal.SIGSTOP)
        time.sleep(LONG_FAULT)
        self._workers.signal(host, signal.SIGCONT)

    def kill_holder(self, _, aim):
        self._workers.replace(aim())

    def kill_after_commit(self, _, aim):
        self._workers.replace(aim("after_commit"))

    def restart_database(self, _, aim):
        """It stops without a checkpoint, and recovers from its log."""
        aim(self._chance.choice(["before_commit", "after_commit"]))
        self._postgres.stop()
        self._postgres.start()

    def close_idle(self, _, aim):
        """Both Redis and the database hang up on connections that are idle."""
        aim(self._chance.choice(["before_commit", "after_commit"]))
        self._network.silence_idle()
        self._network.close_silenced()
        with self._database() as database:
            database.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE state ^@ 'idle'"
            )

    def silence_idle(self, _, aim):
        aim()
        self._network.silence_idle()
        time.sleep(LONG_FAULT / 2)
        self._network.close_silenced()

    def _inflict(self, fault):
        user = self._chance.randrange(USERS)
        inflict = getattr(self if fault in COMMON_FAULTS else self._setup, fault)
        inflict(self._setup.primary_of(user), partial(self._aim, user, self._chance.uniform(1, 3)))

    def _aim(self, user, length, phase="before_commit", *, at_most=inf):
        """Wait until a request of this user lingers in that phase. Returns its worker's host."""
        seconds = {"before_commit": 0, "after_commit": 0, phase: length}
        start, deadline = len(self._history.read()), time.monotonic() + at_most
        key = sender = host = None

        def is_time():
            nonlocal key, sender, host
            if sender is None or not sender.is_alive():
                key, sender = self._clients.send_one(user, seconds)
            for event in self._history.read()[start:]:
                if event["kind"] == phase and event["key"] == key:
                    host = self._workers.host_of(event["pid"])
            return host or time.monotonic() > deadline

        self._wait_for("a slow request", is_time)
        seconds[phase] = 0  # for its repeats
        self._history.note("strike")
        return host

    def _recover(self, fault):
        """Every worker must get a lock again, so that a lock that grants nothing can't pass."""
        start = len(self._history.read())

        def has_served():
            news = self._history.read()[start:]
            served = {event["pid"] for event in news if event["kind"] == "entered"}
            return served >= set(self._workers.pids.values())

        self._setup.settle()
        self._wait_for(f"every worker to get a lock after {fault}", has_served)
        self._end_span(fault)

    def _end_span(self, fault):
        """Spans follow each other without a gap, and each says how often Redis failed over."""
        before, start = self._failovers, self._span_start
        self._setup.settle()
        while (count := self._setup.failovers()) != self._failovers:
            self._failovers = count
            self._setup.settle()
        self._span_start = time.monotonic()
        facts = {"start": start, "end": self._span_start, "failovers": count - before}
        self._history.note("span", fault=fault, **facts)

    def _is_idle(self):
        events = self._history.read()
        alive = set(self._workers.pids.values())
        kinds = [event["kind"] for event in events if event.get("pid") in alive]
        return kinds.count("entered") == kinds.count("left")

    def _wait_for(self, what, condition):
        def unless_crashed():
            news = self._history.read()[self._events_seen :]
            self._events_seen += len(news)
            for event in news:
                assert event["kind"] != "crashed", f"a worker crashed:\n{event['error']}"
            return condition()

        return wait_for(what, unless_crashed)

    def _new_workers(self, uses, breakage):
        setup = self._setup
        for port in {server.port for server in [*setup.fleet.servers, *setup.entry_points()]}:
            for host in HOSTS:
                self._network.relay(host, port)
        return Workers(
            self._history,
            self._folder,
            is_mixed=setup.is_mixed,
            kind=setup.kind,
            ports=[server.port for server in setup.entry_points()],
            replicas=setup.replicas,
            database_url=self._postgres.url,
            uses=uses,
            breakage=breakage,
        )

    def _database(self):
        return psycopg.connect(host="127.0.0.1", port=self._postgres.port, user="postgres")
