"""Workers on one set-up, while one fault follows another."""

import itertools
import json
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.support import until
from tests.support.manual import ROOT

from .checker import read_history
from .network import Network
from .worker import SETTINGS

HOSTS = [f"127.0.0.{number}" for number in range(11, 15)]  # one for each worker
WORKER_FAULTS = ("partition", "kill_holder", "pause_holder")
FAULT_SECONDS = SETTINGS["lease"] + 0.5
CALM_SECONDS = 0.5


class Campaign:
    def __init__(self, setup, folder, seed, *, is_broken=False):
        self._setup = setup
        self._chance = random.Random(seed)
        self._history = folder / "history.jsonl"
        self._is_broken = is_broken
        self._workers = {}

    def run(self, count=None, kinds=None):
        """`count` faults, or one of each kind. Returns the history."""
        kinds = kinds or [*self._setup.faults, *WORKER_FAULTS]
        rounds = (self._chance.sample(kinds, len(kinds)) for _ in itertools.count())
        plan = list(itertools.islice(itertools.chain.from_iterable(rounds), count or len(kinds)))
        self._history.touch()
        with self._setup.fleet as fleet:
            ports = {server.port for server in [*fleet.servers, *self._setup.entry_points()]}
            with Network(HOSTS, ports) as self._network:
                try:
                    self._setup.settle()
                    for host in HOSTS:
                        self._start_worker(host)
                    self._recover()
                    for kind in plan:
                        self._inflict(kind)
                        self._recover()
                finally:
                    for host in self._workers:
                        self._kill_worker(host)
        return read_history(self._history)

    def _inflict(self, kind):
        self._note("fault", name=kind)
        if kind in WORKER_FAULTS:
            trouble = getattr(self, f"_{kind}")(self._a_holding_worker())
        else:
            trouble = getattr(self._setup, kind)(self._setup.victim(self._chance))
        with trouble:
            time.sleep(FAULT_SECONDS)

    def _recover(self):
        """Every worker must get a lock again, so that a lock that grants nothing can't pass."""
        self._setup.settle()
        start = self._history.stat().st_size
        time.sleep(CALM_SECONDS)

        def all_served():
            assert [worker.poll() for worker in self._workers.values()] == [None] * len(HOSTS)
            news = self._history_from(start)
            return all(_entry_of(worker) in news for worker in self._workers.values())

        try:
            until(all_served, patience=60)
        except AssertionError as error:
            error.add_note(f"The history ends:\n{self._history_from(start)[-4000:]}")
            raise

    def _a_holding_worker(self):
        host, start = self._chance.choice(HOSTS), self._history.stat().st_size
        until(lambda: _entry_of(self._workers[host]) in self._history_from(start), patience=60)
        return host

    @contextmanager
    def _partition(self, host):
        self._network.cut = {(host, self._setup.victim(self._chance).port)}
        yield
        self._network.cut = set()

    @contextmanager
    def _kill_holder(self, host):
        self._kill_worker(host)
        self._start_worker(host)
        yield

    @contextmanager
    def _pause_holder(self, host):
        self._workers[host].send_signal(signal.SIGSTOP)
        yield
        self._workers[host].send_signal(signal.SIGCONT)

    def _start_worker(self, host):
        settings = {
            "kind": self._setup.kind,
            "ports": [server.port for server in self._setup.entry_points()],
            "host": host,
            "replicas": self._setup.replicas,
            "history_path": str(self._history),
            "seed": self._chance.random(),
            "is_broken": self._is_broken,
        }
        runner = ["-m", "gevent.monkey", "--module"] if HOSTS.index(host) % 2 else ["-m"]
        command = [sys.executable, *runner, "tests.chaos.worker", json.dumps(settings)]
        worker = self._workers[host] = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)
        with worker.stdout:
            assert worker.stdout.readline() == b"ready\n"

    def _kill_worker(self, host):
        self._note("killing", pid=self._workers[host].pid)
        self._workers[host].kill()
        self._workers[host].wait()

    def _note(self, kind, **facts):
        with self._history.open("a") as history:
            history.write(json.dumps({"kind": kind, "at": time.monotonic(), **facts}) + "\n")

    def _history_from(self, offset):
        with self._history.open() as history:
            history.seek(offset)
            return history.read()


def _entry_of(worker):
    return f'"kind": "read", "hold": "{worker.pid}-'
