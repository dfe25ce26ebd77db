"""Once with workers that are killed, a lock that keeps nobody out, and real clients that retry."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

import grpc
import pytest
import requests
from urllib3 import Retry
from werkzeug.serving import make_server

from tests.support import KEY, PATIENCE, doors
from userlock.integrations.grpc import UserLockInterceptor


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
def test_a_worker_is_killed_at_each_point(start_tellers, framework, db, server):
    repeats = {
        "before the write": "bought",
        "before the commit": "bought",
        "after the commit": "AnswerLost",
        "before the answer is kept": "AnswerLost",
    }
    survivor, *doomed = start_tellers(*[framework] * (1 + len(repeats)))
    for number, (teller, (point, expected)) in enumerate(zip(doomed, repeats.items(), strict=True)):
        order = {"lock": server.url, "keys": [point]}
        teller.tell({**order, "kill_at": point})
        assert teller.process.wait(PATIENCE) == -9
        server.client.delete(KEY)  # as the end of its lease would
        for _ in range(2):
            survivor.tell(order)
            assert (survivor.hear(), db.gold()) == ([expected], number + 1)


def test_simultaneous_repeats_past_a_broken_lock_commit_once(start_tellers, framework, db):
    tellers, keys = start_tellers(framework, framework), [*range(40)]
    for teller in tellers:
        teller.tell({"lock": "memory://", "keys": keys})
    outcomes = [teller.hear() for teller in tellers]
    # Once more, for any key whose runs were both refused.
    tellers[0].tell({"lock": "memory://", "keys": keys})
    assert set(tellers[0].hear()) <= {"bought", "AnswerLost"}, outcomes
    assert db.gold() == len(keys)


@contextmanager
def dropping_the_first_reply(port, containing):
    """A proxy that hangs up in place of that reply. Gives its port, and what it dropped."""
    dropped, sockets = [], []

    def relay(source, sink, is_reply):
        with suppress(OSError):
            while data := source.recv(65536):
                if is_reply and not dropped and containing(data):
                    dropped.append(data)
                    break
                sink.sendall(data)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while client := listener.accept()[0]:
                sockets.extend([client, server := socket.create_connection(("127.0.0.1", port))])
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1], dropped
        listener.shutdown(socket.SHUT_RDWR)
    for each in sockets:
        each.close()


@pytest.mark.only("postgresql", "sqlalchemy")
def test_requests_with_retries_buys_once(open_bank, server):
    bank = open_bank(server.url)
    app = doors.flask_app(bank.locks, lambda: bank.credit() or {"gold": bank.gold()})
    http = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    with dropping_the_first_reply(http.port, bool) as (port, dropped), requests.Session() as client:
        client.trust_env = False
        client.mount(
            "http://", requests.adapters.HTTPAdapter(max_retries=Retry(allowed_methods=None))
        )
        headers = {"User": "1024", "Idempotency-Key": "k"}
        response = client.post(f"http://127.0.0.1:{port}/", "sword", headers=headers)
    http.shutdown()
    assert (len(dropped), response.headers["Idempotent-Replayed"]) == (1, "true")
    assert (response.json(), bank.gold()) == ({"gold": 1}, 1)


@pytest.mark.only("postgresql", "sqlalchemy")
def test_a_grpc_channel_with_a_retry_policy_buys_once(open_bank, server):
    bank = open_bank(server.url)
    buy = grpc.unary_unary_rpc_method_handler(lambda *_: bank.credit() or b"gold %d" % bank.gold())
    interceptor = UserLockInterceptor(bank.locks, user=lambda *_: 1024, once=True)
    policy = {"maxAttempts": 5, "initialBackoff": "0.1s", "maxBackoff": "1s"}
    policy |= {"backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}
    config = {"methodConfig": [{"name": [{}], "waitForReady": True, "retryPolicy": policy}]}
    with doors.grpc_server(interceptor, Buy=buy) as port:
        with dropping_the_first_reply(port, lambda _: bank.gold()) as (proxy, dropped):
            options = [("grpc.service_config", json.dumps(config))]
            with grpc.insecure_channel(f"127.0.0.1:{proxy}", options) as channel:
                method, key = channel.unary_unary("/Shop/Buy"), ("idempotency-key", "k")
                reply, call = method.with_call(b"sword", metadata=[key], timeout=PATIENCE)
                with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                    method(b"sword", metadata=[key, key], timeout=PATIENCE)
    assert (len(dropped), reply, bank.gold()) == (1, b"gold 1", 1)
    assert dict(call.trailing_metadata()) == {"idempotent-replayed": "true"}
