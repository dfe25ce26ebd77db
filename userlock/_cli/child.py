"""A command and all that it starts, as one thing to signal, wait for and stop."""

import fcntl
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
KILL_AFTER = 2.0
PACE = 0.02
FIRST_FREE_DESCRIPTOR = 100  # scripts take the low ones for their own use


class Child:
    """`lifeline` is a pipe whose other end the command and its children inherit."""

    def __init__(self, process: subprocess.Popen[bytes], lifeline: int, signals: list[int]) -> None:
        self._process = process
        self._lifeline = lifeline
        self._signals = signals

    def wait(self, while_: Callable[[], bool], notice: float) -> int:
        """Until all have ended. If `while_()` turns false first, they get `notice` to end."""
        if not self._ends(while_):
            self.signal(signal.SIGTERM)
            deadline = time.monotonic() + notice
            self._ends(lambda: time.monotonic() < deadline)
            self.signal(signal.SIGKILL)
        return self._process.wait()

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
            os.killpg(self._process.pid, signal.SIGCONT)  # a stopped process would not act on it

    def _ends(self, while_: Callable[[], bool]) -> bool:
        while self._process.poll() is None or not select.select([self._lifeline], [], [], 0)[0]:
            if not while_():
                return False
            while self._signals:
                self.signal(self._signals.pop(0))
            time.sleep(PACE)
        return True


@contextmanager
def started(command: list[str], environment: dict[str, str]) -> Iterator[Child]:
    with ExitStack() as stack:

        def handle(number: int, handler: Any) -> None:
            stack.callback(signal.signal, number, signal.signal(number, handler))

        signals: list[int] = []
        for number in map(signal.Signals.__getitem__, PASSED_ON):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                handle(number, lambda number, _: signals.append(number))
        # Ctrl-Z would end our renewals, or keep the user locked out, so it is undone.
        handle(signal.SIGTSTP, lambda *_: None)
        handle(signal.SIGCHLD, lambda *_: signals.append(signal.SIGCONT))

        enlist = stack.enter_context(_killed_with_us())
        lifeline, its_end = os.pipe()
        stack.callback(os.close, lifeline)
        inherited = fcntl.fcntl(its_end, fcntl.F_DUPFD, FIRST_FREE_DESCRIPTOR)
        try:
            process = subprocess.Popen(
                command, env=environment, process_group=0, close_fds=False, preexec_fn=enlist
            )
        finally:
            os.close(its_end)
            os.close(inherited)
        handle(signal.SIGTTOU, signal.SIG_IGN)  # or taking the terminal back would stop us
        stack.enter_context(_terminal_lent_to(process.pid))
        yield Child(process, lifeline, signals)


@contextmanager
def _killed_with_us() -> Iterator[Callable[[], object]]:
    """A SIGKILL leaves us no time, so another process waits for our end of its pipe to close.

    Yields what a group's leader calls between fork and exec. Were we to name the group ourselves,
    a kill just after the fork would leave the command running without the lock.
    """
    command = ["/bin/sh", "-c", 'read group && { read line || kill -s KILL -- "-$group"; }']
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    ) as guard:
        assert guard.stdin is not None
        pipe = guard.stdin.fileno()
        # One bare write: after a fork, a lock that another thread held would never be freed.
        yield lambda: os.write(pipe, b"%d\n" % os.getpid())
        guard.communicate(b"all is well\n")


@contextmanager
def _terminal_lent_to(group: int) -> Iterator[None]:
    """So that the command can prompt, if we are in a terminal's foreground."""
    with ExitStack() as stack:
        with suppress(OSError):
            terminal = stack.enter_context(open("/dev/tty", "rb", buffering=0)).fileno()
            if os.tcgetpgrp(terminal) == os.getpgrp():
                os.tcsetpgrp(terminal, group)
                stack.callback(_take_back, terminal)
                os.killpg(group, signal.SIGCONT)  # it may have tried to read already
        yield


def _take_back(terminal: int) -> None:
    with suppress(OSError):  # it may have hung up
        os.tcsetpgrp(terminal, os.getpgrp())
