"""The Socket.IO recipes work as pasted, on gunicorn under gevent."""

from contextlib import ExitStack

import pytest
import socketio

from tests.support import PATIENCE
from tests.support.recipes import SET_UPS, run_trial, save


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("module", ["game", "flask_game"])
def test_twenty_purchases(module, set_up, gunicorn, run_python, server, locks, tmp_path):
    save("socketio.md", tmp_path, server.url, set_up)
    run_python("players.py")
    ports = [gunicorn(f"{module}:app", "--worker-class", "gevent", cwd=tmp_path) for _ in range(2)]

    with ExitStack() as stack:

        def connect(port, token="demo-token"):
            client = socketio.Client(
                reconnection=False, handle_sigint=False, request_timeout=PATIENCE
            )
            stack.callback(client.disconnect)
            options = {"transports": ["websocket"], "wait_timeout": PATIENCE}
            client.connect(f"http://127.0.0.1:{port}", auth={"token": token}, **options)
            return client

        clients = [connect(port) for port in ports]
        url = f"sqlite:///{tmp_path}/game.db"
        run_trial(lambda order, at: clients[at].call("buy", {"id": order}), locks, url, set_up)
        with pytest.raises(socketio.exceptions.ConnectionError):
            connect(ports[0], "wrong")
