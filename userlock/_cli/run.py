"""`userlock run`: a command under a user's lock."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._lease import Lease
from .._lock import UserLock
from .._user import MAX_NAME_LENGTH, User
from .output import complain

PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
KILL_AFTER = 2.0
PACE = 0.02
STDIN = 0


def run_command(locks: UserLock, user: User, command: list[str], wait: float) -> int:
    """Returns the command's exit status, in the way of a shell."""
    label = f"userlock run {Path(command[0]).name}"[:MAX_NAME_LENGTH]
    with locks.hold(user, wait=wait, max_hold=None, label=label) as lease, _caught() as signals:
        environment = {**os.environ, "USERLOCK_FENCE": str(lease.fence or "")}
        try:
            # In a group of its own, so that whatever it starts can be stopped with it.
            child = subprocess.Popen(command, env=environment, process_group=0)
        except OSError as error:
            complain(f"could not run {command[0]!r}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        with _terminal_lent_to(child.pid):
            _supervise(child, lease, signals)
    lease.check()
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _supervise(child: subprocess.Popen[bytes], lease: Lease, signals: list[int]) -> None:
    while child.poll() is None and not lease.lost:
        while signals:
            _signal_group(child, signals.pop(0))
        time.sleep(PACE)
    if lease.lost:
        _signal_group(child, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(KILL_AFTER)
        _signal_group(child, signal.SIGKILL)
        child.wait()


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)
        os.killpg(child.pid, signal.SIGCONT)  # a stopped process would not act on it


@contextmanager
def _caught() -> Iterator[list[int]]:
    """Collects the signals to pass on. One that is ignored, as under nohup, stays so."""
    caught: list[int] = []
    numbers = [
        n for name in PASSED_ON if signal.getsignal(n := signal.Signals[name]) != signal.SIG_IGN
    ]
    before = [signal.signal(n, lambda number, _: caught.append(number)) for n in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


@contextmanager
def _terminal_lent_to(group: int) -> Iterator[None]:
    """So that the command can prompt. Ctrl-Z is undone: it would keep the user locked out."""

    def resume(*_: object) -> None:
        with suppress(OSError):
            os.killpg(group, signal.SIGCONT)

    try:
        has_terminal = os.tcgetpgrp(STDIN) == os.getpgrp()
    except OSError:
        has_terminal = False
    if has_terminal:
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or taking it back would stop us
        signal.signal(signal.SIGCHLD, resume)
        with suppress(OSError):  # it may have ended already
            os.tcsetpgrp(STDIN, group)
        resume()
    try:
        yield
    finally:
        if has_terminal:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            with suppress(OSError):  # the terminal may have hung up
                os.tcsetpgrp(STDIN, os.getpgrp())
