"""uWSGI forks from C, without the GIL and without Python's hooks."""

import socket
import sys
from pathlib import Path

import pytest

from tests.support.web import CREDITS, at_once, fetch


@pytest.mark.parametrize("master", ["--master", ""], ids=["a master", "no master"])
def test_workers_serve_after_the_lock_was_used_on_import(
    python, server, down, shared_sentinel, monkeypatch, master
):
    monkeypatch.setenv("DOWN_URL", down.url)
    monkeypatch.setenv("SENTINEL_URL", shared_sentinel.url)
    with socket.create_server(("127.0.0.1", 0), backlog=2 * CREDITS) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        options = f"{master} --processes 2 --threads 2 --http-socket fd://{descriptor} --need-app"
        options += f" --disable-logging --home {sys.prefix} --module held_on_import"
        uwsgi = Path(sys.executable).with_name("uwsgi")
        launch = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
        python("-c", launch, uwsgi, *options.split(), pass_fds=[descriptor])
    assert fetch(port, "GET", "/threads") == (200, b"[1, 1, 1, 1]")

    connections = server.connections_made()
    assert set(at_once(lambda: fetch(port, "GET", "/locked"), 40)) == {(200, b"ok")}
    assert int(server.client.get("locked")) == 40
    # The application opens one for each request, and every worker's lock keeps its own open.
    assert server.connections_made() - connections <= 40 + 2 * 5
