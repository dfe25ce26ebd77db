"""The Socket.IO adapter, on both libraries' servers, with a real client."""

import threading
from contextlib import ExitStack

import flask
import flask_socketio
import pytest
import socketio
from sqlalchemy import create_engine
from sqlalchemy.orm import Session
from werkzeug.serving import make_server

from tests.support import OTHER, PATIENCE, USER, is_free, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.banks import Base, Wallet
from userlock import LockUsageError, locking, read_only
from userlock.integrations.socketio import SocketIOUserLock, audit
from userlock.integrations.sqlalchemy import Database


class Site:
    """Either library's server. Its handlers take `*args`, whose last is the event's data."""

    def __init__(self, library, stack):
        self._stack, self._port = stack, None
        self.is_flask = library == "flask"
        if self.is_flask:
            self.app = flask.Flask(__name__)
            self.server = flask_socketio.SocketIO(self.app, async_mode="threading")
            self.Namespace, self.add = flask_socketio.Namespace, self.server.on_namespace
        else:
            self.server = socketio.Server(async_mode="threading")
            self.app = socketio.WSGIApp(self.server)
            self.Namespace, self.add = socketio.Namespace, self.server.register_namespace
        self.on = self.server.on

    def lock(self, locks, user=lambda sid: USER, **options):
        SocketIOUserLock(locks, user=user, **options).init_app(self.server)

    def connect(self, *namespaces, transport="polling"):
        if self._port is None:
            web = make_server("127.0.0.1", 0, self.app, threaded=True)
            threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
            self._stack.callback(web.server_close)
            self._stack.callback(web.shutdown)
            self._port = web.port
        client = socketio.Client(reconnection=False, handle_sigint=False, request_timeout=PATIENCE)
        self._stack.callback(client.disconnect)
        options = {"transports": [transport], "wait_timeout": PATIENCE}
        client.connect(f"http://127.0.0.1:{self._port}", namespaces=["/", *namespaces], **options)
        return client


@pytest.fixture(params=["plain", "flask"])
def site(request, locks):
    with ExitStack() as stack:
        yield Site(request.param, stack)


def label_in(locks):
    return lambda *_: locks.current() and locks.inspect(USER).holders[0].label


def problem_of(answer):
    assert "1024" not in str(answer)
    return answer["error"]["status"], answer["error"]["type"].removeprefix("urn:userlock:")


def test_every_kind_of_handler_is_locked_whenever_it_was_registered(site, locks):
    label = label_in(locks)

    class Shop(site.Namespace):
        on_buy = label

    class Relay(socketio.Namespace):
        def trigger_event(self, event, *args):
            return None if event == "connect" else label()

    site.on("early")(label)
    site.lock(locks)
    site.on("late")(label)
    site.on("*", namespace="/any")(label)
    site.on("everywhere", namespace="*")(label)
    site.add(Shop("/shop"))
    inner = site.server.server if site.is_flask else site.server
    inner.on("direct")(label)
    inner.register_namespace(Relay("/relay"))

    call = site.connect("/shop", "/any", "/relay").call
    assert [call(each) for each in ("early", "late", "direct")] == ["/ early", "/ late", "/ direct"]
    assert call("everywhere") == "* everywhere"
    assert call("buy", namespace="/shop") == "/shop buy"
    assert [call("x", namespace=each) for each in ("/any", "/relay")] == ["/any *", "/relay *"]
    names = ["* everywhere", "/ direct", "/ early", "/ late", "/any *", "/relay *", "/shop buy"]
    assert audit(site.server) == [(name, "locked") for name in names]
    assert is_free(locks)


def test_markers_rules_and_the_audit(site, locks):
    site.on("connect")(lambda *_: None)
    site.on("my ping")(lambda *_: "pong")
    read_only(site.on("look")(lambda *_: "seen"))
    site.on("gift")(locking(also=lambda *args: [("KR", args[-1])], resources={"bag"})(lambda *_: 1))
    assert {kind for _, kind in audit(site.server)} == {"unlocked"}
    site.lock(locks, rules={"/ my *": read_only, "/ typo": read_only})
    assert audit(site.server) == [
        ("/ connect", "read-only"),
        ("/ gift", "scoped"),
        ("/ look", "read-only"),
        ("/ my ping", "read-only"),
        ("/ typo", "unmatched rule"),
    ]
    with Holder(locks):
        call = site.connect().call
        assert [call("look"), call("my ping")] == ["seen", "pong"]
    with Holder(locks, OTHER):
        assert problem_of(call("gift", 2048)) == (429, "busy")


def test_a_refused_event_does_not_run(site, connect, own_server):
    locks, runs = connect(own_server.url, wait=0), []
    site.lock(locks)
    site.on("buy")(lambda *_: runs.append(1))
    call = site.connect().call
    with Holder(locks):
        assert problem_of(call("buy")) == (429, "busy")
    own_server.stop()
    assert problem_of(call("buy")) == (503, "unavailable")
    assert runs == []


def test_on_refusal_answers_only_for_the_adapters_own_lock(site, locks):
    def half_done(*_):
        try:
            visit(locks, OTHER)
        except Exception as error:
            return type(error).__name__

    site.lock(locks, on_refusal=lambda sid, error: (sid, type(error).__name__))
    site.on("buy")(half_done)
    client = site.connect()
    with Holder(locks):
        assert client.call("buy") == (client.get_sid(), "LockTimeout")
    with Holder(locks, OTHER):
        assert client.call("buy") == "LockTimeout"


def test_a_connect_that_is_marked_takes_the_lock(site, locks):
    site.lock(locks, on_refusal=lambda sid, error: "busy")
    site.on("connect")(locking()(lambda *_: locks.require(USER) and None))
    site.connect()
    with Holder(locks), pytest.raises(socketio.exceptions.ConnectionError):
        site.connect()


def test_a_disconnect_waits_for_a_busy_user(site, locks):
    saved = []
    site.lock(locks)
    site.on("disconnect")(lambda *_: saved.append(locks.require(USER).locked))
    client = site.connect(transport="websocket")  # a polling client may leave without a word
    with Holder(locks):
        threading.Thread(target=client.disconnect, daemon=True).start()
        until_queued(locks)
    assert until(lambda: saved) == [True]
    until(lambda: is_free(locks))


def test_a_repeat_on_a_new_connection_gets_the_first_answer(site, connect, server, tmp_path):
    database, runs = Database(create_engine(f"sqlite:///{tmp_path}/game.db")), []
    database.create_tables()
    site.lock(connect(server.url, database=database), once=lambda *args: args[-1].get("id"))
    site.on("connect")(lambda *_: None)
    site.on("buy")(lambda *_: runs.append(1) or (len(runs), {"icon": b"\xff"}))
    order = {"id": 7, "item": "sword", "note": b"\x00"}
    assert [site.connect().call("buy", order) for _ in range(2)] == [(1, {"icon": b"\xff"})] * 2
    call = site.connect().call
    assert problem_of(call("buy", {**order, "item": "shield"})) == (422, "key-reused")
    assert problem_of(call("buy", {**order, "id": []})) == (400, "bad-key")
    assert call("buy", {})[0] == 2


def test_flasks_context_is_there_for_the_user_and_ends_under_the_lock(locks):
    app, server, seen = flask.Flask(__name__), flask_socketio.SocketIO(), []
    adapter = SocketIOUserLock(locks, user=lambda sid: flask.session["user"])
    for _ in range(2):  # as in an app factory
        adapter.init_app(server)
    server.on("connect")(lambda: flask.session.update(user=USER))
    server.on("buy")(lambda: locks.require(USER).locked)
    app.secret_key = "test"
    server.init_app(app, async_mode="threading")
    client = server.test_client(app)
    app.teardown_request_funcs[None].append(lambda _: seen.append(is_free(locks)))
    assert client.emit("buy", callback=True) is True
    assert seen == [False] and is_free(locks)
    assert ("/ buy", "locked") in audit(server)


def test_a_row_that_user_has_loaded_is_read_again(site, connect, server, tmp_path):
    locks, engine = connect(server.url), create_engine(f"sqlite:///{tmp_path}/game.db")
    Base.metadata.create_all(engine)
    mine, theirs, loaded = Session(engine), Session(engine), []
    theirs.add(wallet := Wallet(id=1024, gold=100))
    theirs.commit()
    site.lock(locks, user=lambda sid: loaded.append(mine.get(Wallet, 1024)) or USER)
    site.on("balance")(lambda *_: loaded[0].gold)
    with mine, theirs:
        with locks.hold(USER):
            answer = Task(site.connect().call, "balance")
            until_queued(locks)
            wallet.gold = 70
            theirs.commit()
        assert answer.result() == 70


def test_mistakes_are_named(locks):
    adapter, server = (
        SocketIOUserLock(locks, user=lambda sid: USER),
        socketio.Server(async_mode="threading"),
    )
    with pytest.raises(LockUsageError, match="not AsyncServer"):
        adapter.init_app(socketio.AsyncServer(async_mode="asgi"))
    adapter.init_app(server)
    with pytest.raises(LockUsageError, match="already"):
        SocketIOUserLock(locks, user=lambda sid: USER).init_app(server)
    with pytest.raises(LockUsageError, match="database"):
        SocketIOUserLock(locks, user=lambda sid: USER, once=lambda *_: 1)
