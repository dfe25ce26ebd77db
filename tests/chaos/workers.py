"""Starts, pauses and kills the workers. Half of them use threads, and half gevent."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

from tests.support.history import RELEASE_0_2, unpack
from tests.support.manual import ROOT

from .settings import HOSTS


def compile_imports():
    """Once, or each server of each piece would take the processor for several seconds."""
    modules = (
        "tests.chaos.worker, tests.chaos.bank, sqlalchemy.dialects.postgresql, psycopg, gevent"
    )
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run(
        [sys.executable, "-c", f"import {modules}"], cwd=ROOT, env=environment, check=True
    )


class Workers:
    def __init__(self, history, folder, *, is_mixed, **settings):
        self.pids = {}  # by host
        self._history, self._folder, self._is_mixed = history, folder, is_mixed
        self._settings = settings

    def __enter__(self):
        with ExitStack() as self._stack:
            listeners = {host: socket.create_server((host, 0), backlog=256) for host in HOSTS}
            self.addresses = [
                self._stack.enter_context(s).getsockname() for s in listeners.values()
            ]
            self._listeners = {host: listener.fileno() for host, listener in listeners.items()}

            parents = [
                self._start_parent(ROOT, 0, creates_tables=True),
                self._start_parent(ROOT, 1),
            ]
            if self._is_mixed:
                release = unpack(RELEASE_0_2, self._folder / "release")
                parents += [self._start_parent(release, 0), self._start_parent(release, 1)]
            self._parents = {host: parents[n % len(parents)] for n, host in enumerate(HOSTS)}
            self._stack.callback(self._kill_all)
            for host in HOSTS:
                self._start(host)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def host_of(self, pid):
        return next(host for host, each in self.pids.items() if each == pid)

    def signal(self, host, number):
        os.kill(self.pids[host], number)

    def replace(self, host):
        self._kill(host)
        self._start(host)

    def _start(self, host):
        print(host, file=self._parents[host].stdin, flush=True)
        self.pids[host] = int(self._parents[host].stdout.readline())

    def _kill(self, host):
        self._history.note("killing", pid=self.pids[host])
        os.kill(self.pids.pop(host), signal.SIGKILL)

    def _kill_all(self):
        for host in list(self.pids):
            self._kill(host)

    def _start_parent(self, checkout, uses_gevent, *, creates_tables=False):
        settings = {**self._settings, "listeners": self._listeners}
        settings |= {"history_path": str(self._history.path), "creates_tables": creates_tables}
        runner = ["-m", "gevent.monkey", "--module"] if uses_gevent else ["-m"]
        parent = subprocess.Popen(
            [sys.executable, *runner, "tests.chaos.worker", json.dumps(settings)],
            cwd=checkout,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            pass_fds=list(self._listeners.values()),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._stack.enter_context(parent)
        self._stack.callback(parent.kill)
        return parent
