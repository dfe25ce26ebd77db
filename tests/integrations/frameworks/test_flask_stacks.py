"""Flask's sessions, WebSocket routes, and a user who is named by a hook or a resolver."""

import io
from contextlib import suppress

import flask
import flask_session
import pytest
import strawberry
from flask import request, session
from flask_sqlalchemy import SQLAlchemy
from strawberry.flask.views import GraphQLView

from tests.support import is_free, until_queued
from tests.support.actors import Holder, Task
from userlock import AnswerLost, LockBusy, LockUsageError, Once, locking, read_only
from userlock.integrations.flask import FlaskUserLock, audit
from userlock.integrations.sqlalchemy import Database

KEY = {"Idempotency-Key": "k"}
both_set_ups = pytest.mark.parametrize("has_database", [False, True], ids=["alone", "database"])


class Shop:
    def __init__(self, folder, connect, has_database, user, wait):
        self.app = app = flask.Flask(__name__, static_folder=None)
        app.config.update(SECRET_KEY="for tests", SQLALCHEMY_DATABASE_URI=f"sqlite:///{folder}/db")
        self.db = db = SQLAlchemy(app)

        class Player(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            gold = db.Column(db.Integer)

        self.load = lambda number=1024: db.session.get(Player, number)
        with app.app_context():
            database = Database(db.engine) if has_database else None
        self.locks = connect(region="KR", database=database, wait=wait)
        FlaskUserLock(self.locks, user=user, once=has_database).init_app(app)
        with app.app_context():
            db.create_all()
            db.session.add(Player(id=1024, gold=100))
            db.session.commit()
            if database:
                database.create_tables(db.engine)

    def spend(self, player):
        if has_enough := player.gold >= 30:
            player.gold -= 30
            self.db.session.commit()
        return has_enough

    def gold(self):
        with self.app.app_context():
            return self.load().gold

    def at_once(self, send, count=20):
        with Holder(self.locks):
            requests = [Task(send, self.app.test_client(), n) for n in range(count)]
            until_queued(self.locks, count)
        return [each.result() for each in requests]


@pytest.fixture
def open_shop(tmp_path, server, connect):
    def open_shop(has_database=True, user=lambda: 1024, wait=20):
        return Shop(tmp_path, lambda **s: connect(server.url, **s), has_database, user, wait)

    return open_shop


@both_set_ups
def test_a_resolver_that_checks_the_token(open_shop, has_database):
    shop = open_shop(has_database, user=lambda: None)

    @strawberry.type
    class Root:
        @strawberry.field
        def buy(self, token: int) -> bool:
            player = shop.load(token)
            shop.locks.lock_request(player.id)
            return shop.spend(player)

    def send(client, _):
        return client.post("/", json={"query": "mutation { buy(token: 1024) }"}).json["data"]["buy"]

    schema = strawberry.Schema(strawberry.type(type("Query", (Root,), {})), Root)
    shop.app.add_url_rule("/", view_func=GraphQLView.as_view("graphql", schema=schema))
    assert (shop.at_once(send).count(True), shop.gold()) == (3, 10)


@both_set_ups
def test_every_spelling_of_an_id_has_one_lock(open_shop, has_database):
    shop = open_shop(has_database, user=lambda: request.args["from"])

    @shop.app.post("/gift/<to>")
    @locking(also=lambda to: [to])
    def gift(to):
        return [shop.spend(shop.load(int(to)))]

    answers = shop.at_once(lambda c, n: c.post(f"/gift/{'0' * (n % 3)}1024?from={9000 + n}").json)
    assert (answers.count([True]), shop.gold()) == (3, 10)


def test_before_request_may_name_the_user(open_shop):
    shop, steps = open_shop(user=lambda: None, wait=0), []
    shop.app.before_request(lambda: shop.locks.lock_request(1024))
    shop.app.before_request(lambda: steps.append("hook"))
    shop.app.after_request(lambda response: steps.append("after") or response)

    @shop.app.post("/")
    @locking(once=Once(recover=lambda: steps.append("recover") or "recovered"))
    def buy():
        shop.spend(shop.load())
        return "timed out", 504

    def send(path="/"):
        steps.clear()
        return shop.app.test_client().post(path, headers=KEY).status_code, steps

    with Holder(shop.locks):
        assert send() == (429, ["after"])
        assert send("/missing") == (404, ["hook", "after"])
    assert send() == (504, ["hook", "after"])
    assert send() == (200, ["hook", "recover", "after"])
    assert (send(), shop.gold()) == ((200, ["after"]), 70)


def test_lock_request_fails_in_a_route_that_is_not_covered(locks):
    app, shop = flask.Flask(__name__), flask.Blueprint("shop", __name__)
    FlaskUserLock(locks, user=lambda: None).init_app(shop)
    app.register_blueprint(shop)
    app.get("/")(lambda: locks.lock_request(("KR", 1024)))
    app.testing = True
    with pytest.raises(LockUsageError, match="no adapter covers"):
        app.test_client().get("/")


def test_a_websocket_route_takes_no_lock_and_a_header_makes_none(open_shop):
    shop, upgrade = open_shop(wait=0), {"Connection": "Upgrade", "Upgrade": "websocket"}
    shop.app.add_url_rule("/play", "play", lambda: "open", websocket=True)
    shop.app.add_url_rule("/buy", "buy", lambda: "bought")
    assert audit(shop.app) == [("GET /buy", "locked"), ("GET /play", "websocket")]
    with Holder(shop.locks):
        assert shop.app.test_client().get("/play", headers=upgrade).text == "open"
        assert shop.app.test_client().get("/buy", headers=upgrade).status_code == 400


def test_a_login_behind_basic_authentication_may_write(open_shop):
    shop = open_shop(user=lambda: flask.g.get("user"))

    @shop.app.post("/")
    def log_in():
        flask.g.user = 1024
        session.update(request.args) if request.args else None
        return [shop.spend(shop.load())]

    responses = [shop.app.test_client().post(to, auth=("a", "b")) for to in ("/", "/?user=1024")]
    assert ([each.status_code for each in responses], shop.gold()) == ([500, 200], 70)


def test_a_double_click_leaves_the_cookie_session_as_one_click_does(open_shop):
    shop = open_shop()

    @shop.app.post("/")
    def buy():
        session["order"] = (session.pop("cart")["b"], b"paid")
        flask.flash("bought")
        return flask.redirect("/done")

    def click(**values):
        browser = shop.app.test_client()
        with browser.session_transaction() as before:
            before.update(values)
        assert browser.post("/", headers=KEY).location == "/done"
        with browser.session_transaction() as after:
            return dict(after)

    cart = {"b": "sword", "a": 1}
    first = click(cart=cart, theme="dark")
    assert first == click(cart=cart, theme="dark") and first["order"] == ("sword", b"paid")
    assert click(cart={"b": "newer"})["cart"] == {"b": "newer"}
    with shop.app.app_context():
        stored = shop.db.session.scalars(shop.db.text("SELECT answer FROM userlock_receipts")).all()
    assert b"dark" not in b"".join(filter(None, stored))


@pytest.fixture(params=["redis", "sqlalchemy"])
def on_server(request, open_shop, server, has_database):
    """A shop with Flask-Session, and a client that has a session."""
    shop = open_shop(has_database)
    stores = {"SESSION_REDIS": server.client, "SESSION_SQLALCHEMY": shop.db}
    shop.app.config.update(stores, SESSION_TYPE=request.param)
    flask_session.Session(shop.app)
    shop.client = shop.app.test_client()

    def stored(**values):
        with shop.client.session_transaction() as opened:
            opened.update(values)
            return {key: value for key, value in opened.items() if key != "_permanent"}

    shop.stored = lambda **values: Task(stored, **values).result()
    shop.stored(count=0)
    return shop


@both_set_ups
def test_waiters_each_add_to_a_session_on_the_server(on_server):
    def send(client, _):
        client.set_cookie("session", on_server.client.get_cookie("session").value)
        return client.post("/").status_code

    on_server.app.post("/")(lambda: session.update(count=session["count"] + 1) or "ok")
    assert on_server.at_once(send, 10) == [200] * 10
    assert on_server.stored() == {"count": 10} and is_free(on_server.locks)


@both_set_ups
@pytest.mark.parametrize("kind", ["refused", "read-only", "read-only, with a change"])
def test_a_request_without_the_lock_does_not_undo_the_holders_change(on_server, kind):
    own = {"seen": True} if "change" in kind else {}
    marker = locking(wait=0) if kind == "refused" else read_only
    on_server.app.post("/")(marker(lambda: (own and session.update(own)) or "ok"))
    on_server.app.after_request(lambda response: on_server.stored(count=1) and response)
    with Holder(on_server.locks):
        assert on_server.client.post("/").status_code == (429 if kind == "refused" else 200)
    assert on_server.stored() == {"count": 1, **own}


@pytest.mark.parametrize("has_database", [True])
def test_a_replay_puts_nothing_back_into_a_session_on_the_server(on_server):
    on_server.app.post("/")(lambda: session.update(count=1) or "granted")
    assert on_server.client.post("/", headers=KEY).text == "granted"
    on_server.stored(count=0)  # it is spent
    assert on_server.client.post("/", headers=KEY).text == "granted"
    assert on_server.stored() == {"count": 0}


@pytest.mark.parametrize("has_database", [False])
def test_a_list_from_before_the_lock_stays_part_of_the_session(on_server):
    def add_to_cart():
        flask.g.cart.append("sword")
        session.modified = True
        return "ok"

    on_server.app.before_request(lambda: setattr(flask.g, "cart", session.setdefault("cart", [])))
    on_server.app.post("/")(add_to_cart)
    assert [on_server.client.post("/").text for _ in range(3)] == ["ok"] * 3
    assert on_server.stored()["cart"] == ["sword"] * 3


@pytest.mark.parametrize("has_database", [False])
@pytest.mark.parametrize("detour", ["a copy of the context", "a refusal that it catches"])
def test_a_view_without_the_lock_still_saves_its_own_change(on_server, detour):
    @on_server.app.post("/")
    @read_only
    def view():
        if detour == "a copy of the context":
            Task(flask.copy_current_request_context(bool)).result()
        else:
            with pytest.raises(LockBusy), on_server.locks.hold(1024, wait=0):
                pass
        session["count"] += 1
        return "ok"

    with Holder(on_server.locks):
        assert on_server.client.post("/").text == "ok"
    assert on_server.stored() == {"count": 1}


def test_a_hook_that_changes_every_session_makes_no_request_a_login(open_shop):
    shop = open_shop(True, user=lambda: flask.g.get("user"))
    shop.app.before_request(lambda: setattr(session, "permanent", True))
    shop.app.post("/")(lambda: setattr(flask.g, "user", 1024) or str(shop.spend(shop.load())))
    response = shop.app.test_client().post("/", headers={"Authorization": "Bearer token"})
    assert (response.status_code, shop.gold()) == (500, 100)


@pytest.mark.parametrize("where", ["a signal", "a stream", "after an upload is closed"])
def test_a_key_counts_wherever_the_user_is_named(open_shop, where):
    shop = open_shop(True, user=lambda: None)

    def buy(*_):
        if where == "after an upload is closed":
            request.files["file"].close()
        shop.locks.lock_request(1024)
        yield str(shop.spend(shop.load()))

    def name_user(_):
        shop.locks.lock_request(1024)

    if where == "a signal":
        flask.request_started.connect(name_user, shop.app)
    shop.app.post("/")(lambda: flask.stream_with_context(buy()) if "stream" in where else [*buy()])
    for _ in range(2):
        with suppress(*[AnswerLost] * ("stream" in where)):
            headers, data = {**KEY, "Authorization": "a"}, {"file": (io.BytesIO(b"x"), "x")}
            response = shop.app.test_client().post("/", headers=headers, data=data, buffered=True)
            assert response.status_code == 200
    assert shop.gold() == 70
