"""`run`."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support import PATIENCE, USER, is_free, throughout, until
from tests.support.command import USERLOCK
from userlock.testing import held_by_other, lose, wait_until_queued


@pytest.fixture
def locks(server, connect):
    return connect(server.url)


@pytest.fixture
def start(server):
    started = []

    def start(script, *before, **settings):
        command = [*(before or [USERLOCK]), "run", "--url", server.url, "KR:1024", "--"]
        settings = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **settings}
        started.append(subprocess.Popen([*command, "sh", "-c", script], **settings))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def test_it_waits_holds_and_passes_on_the_exit_code(start, locks):
    with held_by_other(locks, USER) as before:
        process = start("echo $USERLOCK_FENCE; read code; exit $code")
        wait_until_queued(locks, USER, timeout=PATIENCE)
    assert int(process.stdout.readline()) > before.fence
    assert locks.inspect(USER).holders[0].label == "userlock run sh"
    process.communicate("42\n", PATIENCE)
    assert (process.returncode, is_free(locks)) == (42, True)


@pytest.mark.parametrize(("trap", "status"), [("trap 'exit 3' TERM;", 3), ("", 143)])
def test_a_signal_is_passed_on(start, locks, trap, status):
    process = start(f"{trap} echo ready; read line")
    process.stdout.readline()
    process.terminate()
    assert (process.wait(PATIENCE), is_free(locks)) == (status, True)


def test_a_loss_stops_the_command_and_all_that_it_started(start, locks):
    impatient = (
        "import sys; from userlock import _cli; from userlock._acquisition import acquisition;"
        "acquisition.RENEWALS_PER_LEASE = 150; _cli.child.KILL_AFTER = 0.1; sys.exit(_cli.main())"
    )
    script = "trap '' TERM; sleep 60 & echo ready; wait"
    process = start(script, sys.executable, "-c", impatient, stderr=subprocess.PIPE)
    process.stdout.readline()
    lose(locks, USER)
    _, errors = process.communicate(timeout=PATIENCE)  # `sleep` has the pipes open too
    assert (process.returncode, errors.count("\n"), "is lost" in errors) == (70, 1, True)


def test_a_command_that_is_not_there(userlock, server, locks):
    result = userlock("run", "--url", server.url, "KR:1024", "--", "no-such-repair", "--", "-x")
    assert (result.status, "no-such-repair" in result.err, is_free(locks)) == (127, True, True)


def test_the_command_can_prompt_on_a_terminal_and_outlives_ctrl_z(start, locks):
    keyboard, terminal = pty.openpty()
    take_terminal = (
        "import fcntl, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
        "from userlock import _cli; sys.exit(_cli.main())"
    )
    script = "echo $$; read answer; exit $answer"
    process = start(
        script, sys.executable, "-c", take_terminal, stdin=terminal, start_new_session=True
    )
    group = int(process.stdout.readline())
    until(lambda: os.tcgetpgrp(keyboard) == group)
    os.killpg(group, signal.SIGTSTP)
    os.write(keyboard, b"5\n")
    assert process.wait(PATIENCE) == 5
    os.close(keyboard)
    os.close(terminal)


def test_the_lock_is_kept_for_what_the_command_left_running(start, locks):
    process = start("exec 9<&0; (read line <&9) & echo $$")
    leader = int(process.stdout.readline())
    until(lambda: subprocess.run(["ps", "-p", str(leader)], capture_output=True).returncode)
    throughout(0.2, lambda: not is_free(locks))
    process.communicate("\n", PATIENCE)
    assert (process.returncode, is_free(locks)) == (0, True)


def test_the_command_does_not_outlive_a_kill(start):
    process = start("echo ready; sleep 60")
    process.stdout.readline()
    process.kill()
    assert process.communicate(timeout=PATIENCE)[0] == ""  # `sleep` has the pipe open too


def test_the_command_does_not_outlive_a_kill_as_it_starts(start):
    stalls_after_the_start = (
        "import signal, subprocess, sys; from userlock import _cli\n"
        "class Popen(subprocess.Popen):\n"
        "    def __init__(self, command, **settings):\n"
        "        super().__init__(command, **settings)\n"
        "        while 'echo ready' in command[-1]: signal.pause()\n"
        "subprocess.Popen = Popen; sys.exit(_cli.main())"
    )
    process = start("echo ready; sleep 60", sys.executable, "-c", stalls_after_the_start)
    process.stdout.readline()
    process.kill()
    assert process.communicate(timeout=PATIENCE)[0] == ""


def test_it_is_not_suspended_apart_from_the_command(start):
    process = start("echo ready; read code; exit $code", process_group=0)
    process.stdout.readline()
    process.send_signal(signal.SIGTSTP)
    process.communicate("4\n", PATIENCE)
    assert process.returncode == 4
