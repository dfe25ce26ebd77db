"""Real servers: concurrent credits to one user all count, and without the lock they don't."""

import socket
import subprocess
from contextlib import ExitStack
from itertools import cycle

import grpc
import pytest

from tests.support import is_free, until
from tests.support.web import CREDITS, WORKERS, at_once, fetch


def assert_only_the_lock_keeps_every_credit(server):
    assert int(server.client.get("locked")) == CREDITS
    assert 0 < int(server.client.get("unlocked")) < CREDITS


@pytest.mark.parametrize("worker", WORKERS)
@pytest.mark.parametrize("framework", ["wsgi", "flask"])
def test_gunicorn(framework, worker, gunicorn, server, locks):
    port = gunicorn(f"{framework}_app:app", *worker.split())
    for path in ("/locked", "/unlocked"):
        assert set(at_once(lambda path=path: fetch(port, "GET", path))) == {(200, b"ok")}
    assert_only_the_lock_keeps_every_credit(server)

    with socket.create_connection(("127.0.0.1", port)) as leaving:
        leaving.sendall(b"GET /stream HTTP/1.1\r\nHost: shop\r\n\r\n")
        assert leaving.recv(1) and not is_free(locks)
    until(lambda: is_free(locks))

    for method, path in [("GET", "/file"), ("HEAD", "/file"), ("HEAD", "/locked")]:
        assert fetch(port, method, path)[0] == 200
        until(lambda: is_free(locks))


@pytest.mark.parametrize("concurrency", ["threads", "gevent"])
def test_grpc(concurrency, python, server):
    servers = [python("grpc_app.py", concurrency, stdout=subprocess.PIPE) for _ in range(2)]
    with ExitStack() as stack:
        addresses = [f"127.0.0.1:{int(each.stdout.readline())}" for each in servers]
        channels = cycle([stack.enter_context(grpc.insecure_channel(each)) for each in addresses])
        for name in ("locked", "unlocked"):
            methods = [next(channels).unary_unary(f"/Shop/{name}") for _ in range(CREDITS)]
            calls = [method.future(b"1024", timeout=60) for method in methods]
            assert {call.result() for call in calls} == {b"ok"}
    assert_only_the_lock_keeps_every_credit(server)
