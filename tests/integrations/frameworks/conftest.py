import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from tests.support import PATIENCE
from tests.support.manual import ROOT, files_in
from tests.support.web import APPS, CREDITS

collect_ignore = ["stacks"]  # these are slow, so they run only when named


@pytest.fixture
def locks(server, connect):
    return connect(server.url, wait=0)


@pytest.fixture
def python(server, tmp_path):
    """Starts Python with these arguments, and ends it and its workers after the test."""

    def stop(process):
        with suppress(ProcessLookupError):  # it has ended by itself
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate(timeout=PATIENCE)

    with ExitStack() as stack:

        def start(*arguments, cwd=APPS, **settings):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=cwd,
                env={**os.environ, "USERLOCK_URL": server.url, "HOME": str(tmp_path)},
                start_new_session=True,
                text=True,
                **settings,
            )
            stack.callback(stop, process)
            return process

        yield start


@pytest.fixture
def gunicorn(python):
    """Gives the port, which queues connections until a worker is up. `.process` is the last one."""

    def start(app, *options, cwd=APPS, runner=("-m",)):
        with socket.create_server(("127.0.0.1", 0), backlog=2 * CREDITS) as listener:
            descriptor = listener.fileno()
            options = [*options, "--bind", f"fd://{descriptor}"]
            start.process = python(
                *runner, "gunicorn", *options, app, cwd=cwd, pass_fds=[descriptor]
            )
            return listener.getsockname()[1]

    return start


@pytest.fixture
def paste(server, tmp_path):
    """Saves a page's files, or those whose paths start so. Django's settings are added to."""

    def save(page, *starts):
        for path, code in files_in(ROOT / "docs" / page, server.url).items():
            if path.startswith(starts or ""):
                with (tmp_path / path).open("a" if path.endswith("settings.py") else "w") as file:
                    file.write(code)

    return save


@pytest.fixture
def run_python(tmp_path):
    """Runs Python to its end beside those files, and gives all that it printed."""

    def to_its_end(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=3 * PATIENCE)
        output = (done.stdout + done.stderr).decode()
        assert done.returncode == 0, output
        return output

    return to_its_end
