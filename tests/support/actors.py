"""Other requests: threads (greenlets under the patch) and processes."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from . import PATCHED, PATIENCE, USER, until

PROGRAMS = Path(__file__).parent / "programs"


class Task:
    """Runs a function beside the test."""

    def __init__(self, function, *arguments, **keywords):
        self._value = self._error = None
        self._thread = threading.Thread(
            target=self._run, args=(function, arguments, keywords), daemon=True
        )
        self._thread.start()

    def _run(self, function, arguments, keywords):
        try:
            self._value = function(*arguments, **keywords)
        except BaseException as error:
            self._error = error

    @property
    def done(self):
        return not self._thread.is_alive()

    def result(self):
        self._thread.join(PATIENCE)
        assert self.done, "the task never ended"
        if self._error is not None:
            raise self._error
        return self._value


def visit(locks, user=USER, **options):
    """Enter and leave at once."""
    with locks.hold(user, **options) as lease:
        return lease


class Holder:
    """Another request, which stays in its block until told to leave."""

    def __init__(self, locks, user=USER, **options):
        self.lease = None
        self._leave = threading.Event()
        self._task = Task(self._stay_inside, locks.hold(user, **options))

    def _stay_inside(self, block):
        with block as self.lease:
            self._leave.wait(3 * PATIENCE)

    def entered(self):
        until(lambda: self.lease or self._task.done)
        if self.lease is None:
            self._task.result()
        return self

    def leave(self):
        self._leave.set()
        self._task.result()

    def __enter__(self):
        return self.entered()

    def __exit__(self, *_):
        self.leave()


class Program:
    """One of the programs, patched if the suite is, which speaks in lines of JSON."""

    def __init__(self, name, *arguments, patched=PATCHED, folder=PROGRAMS, path=None):
        runner = ["-m", "gevent.monkey", "--module"] if patched else ["-m"]
        command = [sys.executable, *runner, name, *map(json.dumps, arguments)]
        self.process = subprocess.Popen(
            command,
            env=path and {**os.environ, "PYTHONPATH": str(path)},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def tell(self, message="go"):
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def hear(self):
        line = self.process.stdout.readline()
        assert line, f"the program ended with status {self.process.wait()}"
        return json.loads(line)

    def finish(self):
        assert self.process.wait(PATIENCE) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()
