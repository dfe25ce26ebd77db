"""The packet server's recipes work as pasted, on MySQL. Their shops also work on threads."""

import json
import socket

import pytest

from tests.support import PATIENCE, until_queued
from tests.support.actors import Holder, Task
from tests.support.recipes import SET_UPS, run_trial, save, until_listening
from tests.support.server import free_port

ON_THREADS = """
import importlib, json, socketserver, sys

shop = importlib.import_module(sys.argv[1])

class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(json.dumps(shop.handle(json.loads(line))).encode() + b"\\n")

socketserver.ThreadingTCPServer.request_queue_size = 64
socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""


def buy(port, order, token="demo-token"):
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(json.dumps({"token": token, "order_id": order}).encode() + b"\n")
        with connection.makefile() as lines:
            return json.loads(lines.readline())


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("program", ["packet_server.py", "on_threads.py"])
@pytest.mark.parametrize("shop", ["sqlalchemy_shop", "peewee_shop", "pymysql_shop"])
def test_twenty_purchases(
    shop, program, set_up, python, run_python, server, locks, mysql, tmp_path
):
    changes = [("1:3306/", f"1:{mysql.port}/"), ("port=3306", f"port={mysql.port}")]
    save("packets.md", tmp_path, server.url, set_up, changes)
    (tmp_path / "on_threads.py").write_text(ON_THREADS)
    run_python(f"{shop}.py")
    ports = [free_port(), free_port()]
    processes = [python(program, shop, port, cwd=tmp_path) for port in ports]
    for port in ports:
        assert buy(until_listening(port), 1, token=0) == {"error": "log in first"}
    url = mysql.url.replace("/bank", "/game")
    run_trial(lambda order, process: buy(ports[process], order), locks, url, set_up)

    if program == "packet_server.py":
        with Holder(locks):
            waiting = Task(buy, ports[0], 99)
            until_queued(locks)
            processes[0].terminate()
            assert waiting.result() == {"error": "try again"}
        assert processes[0].wait(PATIENCE) == 0
