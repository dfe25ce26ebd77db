import io

import pytest
from flask import Blueprint, Flask, Response, abort, g, request, send_file, stream_with_context
from flask.views import MethodView

from tests.support import OTHER, USER, is_free
from tests.support.actors import Holder, visit
from userlock import LockUsageError, locking, read_only
from userlock.integrations.flask import FlaskUserLock, audit


@pytest.fixture
def app(locks):
    app = Flask(__name__)
    FlaskUserLock(locks, user=lambda: g.get("user", USER)).init_app(app)
    return app


def route(target, view, path="/", **options):
    target.add_url_rule(path, path.strip("/") or "view", view, **options)


def test_the_lock_covers_everything_from_the_view_to_the_last_callback(app, locks):
    steps = []

    def note(step):
        steps.append((step, locks.current() is not None and locks.current().locked))

    def body():
        note("body")
        yield request.path

    def view():
        note("view")
        response = Response(stream_with_context(body()))
        response.call_on_close(lambda: note("close"))
        return response

    route(app, view)
    app.before_request(lambda: note("before"))
    app.after_request(lambda response: note("after") or response)
    app.teardown_request(lambda _: note("teardown"))
    app.teardown_appcontext(lambda _: note("commit"))
    assert app.test_client().get("/").text == "/"
    expected = dict.fromkeys(["view", "after", "teardown", "commit", "body", "close"], True)
    assert set(steps) == {("before", False), *expected.items()}
    assert is_free(locks)


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize(
    ("view", "status"),
    [
        (lambda: "ok", 200),
        (lambda: ("", 204), 204),
        (lambda: abort(403), 403),
        (lambda: 1 / 0, 500),
    ],
)
def test_a_complete_response_needs_no_closing(app, locks, method, view, status):
    route(app, view)
    response = app.test_client().open("/", method=method)
    assert is_free(locks)
    assert response.status_code == status


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize(
    "view", [lambda: send_file(io.BytesIO(b"ok"), "text/plain"), lambda: iter(["o", "k"])]
)
def test_a_file_or_stream_is_locked_until_closed(app, locks, method, view):
    route(app, view)
    with app.test_client().open("/", method=method):
        assert method == "HEAD" or app.test_client().get("/").status_code == 429
    assert is_free(locks)


def test_a_callback_of_a_complete_response_runs_under_the_lock(app, locks):
    response, seen = Response("ok"), []
    response.call_on_close(lambda: seen.append(locks.current().locked))
    route(app, lambda: response)
    app.test_client().get("/").close()
    assert seen == [True] and is_free(locks)


def test_an_error_that_propagates_releases(app, locks):
    app.testing = True
    route(app, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept_alive:
        app.test_client().get("/")
    assert is_free(locks), kept_alive


def test_a_stream_can_release_early(app, locks):
    def stream():
        locks.current().release()
        yield from "ab"

    route(app, stream)
    with app.test_client().get("/") as response:
        assert next(response.response) == b"a"
        assert is_free(locks)


def test_the_lock_stands_inside_a_blueprints_authentication(app, locks):
    shop = Blueprint("shop", __name__)
    route(shop, lambda: str(locks.current().user))

    @shop.before_request
    def authenticate():
        g.user = OTHER if request.args else abort(401)

    app.register_blueprint(shop)
    with Holder(locks):
        assert app.test_client().get("/").status_code == 401
        assert app.test_client().get("/?token").text == "KR:2048"


def test_a_blueprints_lock_covers_it_and_its_children_only(locks):
    app, shop, child = Flask(__name__), Blueprint("shop", __name__), Blueprint("child", __name__)
    FlaskUserLock(locks, user=lambda: USER).init_app(shop)
    for target in (app, shop, child):
        route(target, lambda: "ok")
    shop.register_blueprint(child, url_prefix="/child")
    app.register_blueprint(shop, url_prefix="/shop", name="renamed")
    with Holder(locks):
        paths = ["/", "/shop/", "/shop/child/"]
        assert [app.test_client().get(path).status_code for path in paths] == [200, 429, 429]
    assert [dict(audit(app))[f"GET {path}"] for path in paths] == ["unlocked", "locked", "locked"]


def test_what_runs_no_view_takes_no_lock(locks, tmp_path):
    (tmp_path / "logo").write_text("")
    app = Flask(__name__, static_folder=tmp_path, static_url_path="/static")
    FlaskUserLock(locks, user=lambda: USER).init_app(app)
    route(app, lambda: "ok")
    client = app.test_client()
    with Holder(locks), client.get("/static/logo") as logo:
        responses = [logo, client.get("/missing"), client.post("/"), client.options("/")]
    assert [each.status_code for each in responses] == [200, 404, 405, 200]


def test_markers_and_their_audit(app, locks):
    @read_only
    class Mail(MethodView):
        def get(self):
            return "ok"

        @locking(resources={"mail"})
        def post(self):
            return "ok"

    class Inherits(Mail):
        pass

    route(app, Mail.as_view("mail"), "/mail")
    route(app, Inherits.as_view("inherits"), "/inherits")
    route(app, read_only(lambda: "ok"), "/look")
    expected = {
        "GET /inherits": "locked",
        "GET /look": "read-only",
        "GET /mail": "read-only",
        "GET /static/<path:filename>": "read-only",
        "POST /inherits": "scoped",
        "POST /mail": "scoped",
    }
    assert audit(app) == list(expected.items())
    printed = app.test_cli_runner().invoke(args=["userlock-audit"]).output
    assert printed.split() == [w for name, kind in expected.items() for w in (kind, *name.split())]

    client = app.test_client()
    with Holder(locks, resources={"bag"}):
        responses = [client.head("/mail"), client.post("/mail"), client.get("/inherits")]
    assert [each.status_code for each in responses] == [200, 200, 429]


def test_also_gets_the_views_arguments(app, locks):
    route(app, locking(also=lambda to: [("KR", to)])(lambda to: "ok"), "/gift/<to>")
    with Holder(locks, OTHER):
        assert app.test_client().get("/gift/2048").status_code == 429
        assert app.test_client().get("/gift/7").status_code == 200


def test_only_its_own_refusal_is_a_429(app, locks):
    route(app, lambda: visit(locks, OTHER))
    with Holder(locks, OTHER):
        assert app.test_client().get("/").status_code == 500
        with Holder(locks):
            response = app.test_client().get("/")
    assert (response.json["status"], response.headers["Retry-After"]) == (429, "1")


def test_the_refusal_can_be_replaced(own_server, connect):
    own_server.stop()
    app, locks = Flask(__name__), connect(own_server.url)
    replace = lambda error: (type(error).__name__, 418) if request.args else None  # noqa: E731
    FlaskUserLock(locks, user=lambda: USER, on_refusal=replace).init_app(app)
    route(app, lambda: "ok")
    assert app.test_client().get("/?own").text == "LockUnavailable"
    assert app.test_client().get("/").status_code == 503


def test_a_request_dispatched_by_hand(app, locks):
    route(app, lambda: str(locks.current().locked))
    with app.test_request_context("/"):
        assert app.full_dispatch_request().data == b"True"
        assert is_free(locks)


def test_a_second_lock_for_one_app_is_refused(app, locks):
    with pytest.raises(LockUsageError, match="has a FlaskUserLock already"):
        FlaskUserLock(locks, user=lambda: OTHER).init_app(app)


def test_on_locked_drops_a_row_that_was_loaded_before_the_lock(locks):
    app, rows = Flask(__name__), {"gold": 100}
    app.before_request(lambda: g.__dict__.update(session=dict(rows)))
    app.before_request(lambda: rows.update(gold=0))  # the request before this one commits
    FlaskUserLock(locks, user=lambda: USER, on_locked=lambda: g.session.update(rows)).init_app(app)
    route(app, lambda: g.session)
    assert app.test_client().get("/").json == {"gold": 0}


@pytest.mark.parametrize(
    "body",
    [{"decorators": [read_only]}, {"dispatch_request": read_only(lambda self: "ok")}],
    ids=["decorators", "dispatch_request"],
)
def test_a_subclass_inherits_no_read_only_for_all_methods(app, body):
    base = type("Base", (MethodView,), {"get": lambda self: "ok", **body})
    app.add_url_rule("/base", view_func=base.as_view("base"))
    app.add_url_rule("/sub", view_func=type("Sub", (base,), {"post": base.get}).as_view("sub"))
    assert {("GET /base", "read-only"), ("POST /sub", "locked")} <= set(audit(app))
