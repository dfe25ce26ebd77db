"""`lock_request`, and writes without a lock, in Flask, Django and WSGI alike."""

from contextlib import ExitStack, suppress
from types import SimpleNamespace

import flask
import pytest
import werkzeug

from tests.support import OTHER, doors, is_free
from tests.support.actors import Holder
from userlock import LockUsageError, Once, UserLock, locking, read_only
from userlock.integrations.flask import FlaskUserLock
from userlock.integrations.wsgi import UserLockMiddleware

pytestmark = pytest.mark.parametrize(
    ("set_up", "framework", "server_kind"),
    [
        ("sqlite", "sqlalchemy", "flask"),
        ("sqlite", "sqlalchemy", "wsgi"),
        ("sqlite", "django", "django"),
    ],
)
KEY = {"Idempotency-Key": "k"}
BEARER = {"Authorization": "Bearer token"}


@pytest.fixture
def site(open_bank, server_kind, events):
    """`serve(view)` gives `post`. The view gets a function that reads the body, and gives text."""
    site = SimpleNamespace(user=lambda: None, on_refusal=lambda: None, mode="enforce")
    hooks = {"user": lambda *_: site.user(), "on_refusal": lambda *_: site.on_refusal()}
    hooks |= {"once": True, "guest_cookie": "cart"}
    settings = {"wait": 0, "on_event": events.append, "mode": lambda *_: site.mode}
    site.bank = open_bank(**settings, **hooks if server_kind == "django" else {})
    site.locks = site.bank.locks

    def adapt(view):
        if server_kind == "django":
            from django.http import HttpResponse

            return lambda request: HttpResponse(view(request.read))
        if server_kind == "flask":
            return lambda: view(flask.request.stream.read)

        def app(environ, start_response):
            start_response("200 OK", [])  # a response that the client must not get if it is stopped
            return [view(werkzeug.Request(environ).stream.read).encode()]

        return app

    def serve(view, marker=lambda view: view):
        marked = marker(adapt(view))
        if server_kind == "django":
            app = stack.enter_context(doors.django_app(marked))
        elif server_kind == "flask":
            app = flask.Flask(__name__)
            FlaskUserLock(site.locks, **hooks).init_app(app)
            app.post("/")(marked)
            app.testing = True
        else:
            app = UserLockMiddleware(marked, site.locks, **hooks)

        def post(headers=(), **more):
            try:
                client = werkzeug.Client(app, use_cookies=False)
                return client.post("/", headers=headers, buffered=True, **more)
            except LockUsageError as error:
                return werkzeug.Response(str(error), 500)

        return post

    site.serve, site.adapt = serve, adapt
    with ExitStack() as stack:
        yield site


def buying(site, before=bool):
    def view(read):
        before()
        site.locks.lock_request(1024)
        site.bank.credit()
        return str(site.bank.gold())

    return view


def reports(events):
    return [each for each in events if each.kind == "unlocked_write"]


def test_the_lock_is_taken_there_with_the_routes_markers_and_kept_to_the_end(site):
    def view(read):
        assert is_free(site.locks)
        for spelling in (1024, "1024", "01024", 2048):
            site.locks.lock_request(spelling)
        return str([len(site.locks.inspect(each).holders) for each in (1024, 2048)])

    post = site.serve(view, locking(also=lambda *_: [2048]))
    assert post().text == "[1, 1]" and is_free(site.locks) and is_free(site.locks, OTHER)
    with Holder(site.locks, OTHER):
        assert post().json["type"] == "urn:userlock:busy"


def test_the_answer_to_a_refusal_may_authenticate_again(site):
    site.on_refusal = lambda: site.locks.lock_request(1024)
    with Holder(site.locks):
        assert site.serve(buying(site))().status_code == 429


def test_it_works_inside_user(site, events):
    site.user = lambda: site.locks.lock_request(1024)
    post = site.serve(lambda read: site.bank.credit() or str(site.locks.current().user))
    assert [post(KEY).text, post(KEY).text, site.bank.gold()] == ["KR:1024", "KR:1024", 1]
    with Holder(site.locks):
        assert post().status_code == 429
    assert "anonymous" not in [each.kind for each in events]


def test_a_refusal_and_a_repeat_stop_the_view(site):
    post = site.serve(buying(site))
    with Holder(site.locks):
        assert post(KEY).status_code == 429
    first, again = post(KEY), post(KEY)
    assert (first.text, again.text, again.headers["Idempotent-Replayed"]) == ("1", "1", "true")
    assert (post(KEY, data="other").status_code, site.bank.gold()) == (422, 1)


@pytest.mark.parametrize("swallowed", [Exception, BaseException])
@pytest.mark.parametrize("why", ["busy", "a repeat", "also= fails", "on_refusal fails"])
def test_a_view_that_catches_everything_still_writes_nothing(site, swallowed, why):
    def view(read):
        with suppress(swallowed):
            site.locks.lock_request(1024)
        with suppress(swallowed):
            site.bank.credit()
        return str(site.bank.gold())

    def fail(*_):
        raise LockUsageError("it fails")

    post = site.serve(view, locking(also=fail if why == "also= fails" else None))
    site.on_refusal = fail if why == "on_refusal fails" else site.on_refusal
    gold = int(post(KEY).text) if why == "a repeat" else 0
    with Holder(site.locks, OTHER if why == "a repeat" else 1024):
        status = post(KEY).status_code
    assert (status, site.bank.gold()) == ({"busy": 429, "a repeat": 200}.get(why, 500), gold)


@pytest.mark.parametrize("size", [1, 3, 99])
def test_a_repeat_must_match_the_part_of_the_body_that_was_read_before(site, size):
    def view(read):
        start = read(size)
        site.locks.lock_request(1024)
        return (start + read()).decode()

    post = site.serve(view)
    assert [post(KEY, data="a sword").text for _ in range(2)] == ["a sword"] * 2
    assert [post(KEY, data=each).status_code for each in ("A sword", "a sworD")] == [422] * 2


def test_recover_takes_the_place_of_the_rest_of_the_view(site):
    def view(read):
        buying(site)(read)
        raise LockUsageError("the payment has timed out")

    recover = site.adapt(lambda read: f"{site.locks.current().user} {read().decode()}")
    post = site.serve(view, locking(once=Once(recover=recover)))
    assert post(KEY, data="sword").status_code == 500
    assert [post(KEY, data="sword").text for _ in range(2)] == ["KR:1024 sword"] * 2
    assert site.bank.gold() == 1


def test_the_key_of_a_guest_who_logs_in_is_the_users_too(site):
    post = site.serve(buying(site))
    cookies = ["cart=a", "cart=a", "cart=b", ""]
    assert [post({**KEY, "Cookie": each}).text for each in cookies] == [*"1111"]


def test_a_read_only_route_takes_no_lock_and_its_write_is_reported(site, events):
    with Holder(site.locks):
        assert site.serve(buying(site), read_only)().text == "1"
    assert len(reports(events)) == 1


def test_elsewhere_it_is_an_error(site):
    with pytest.raises(LockUsageError, match="only in a request"):
        site.locks.lock_request(1024)
    with UserLock("memory://", region="KR") as other:
        assert site.serve(lambda read: other.lock_request(1024))().status_code == 500


@pytest.mark.parametrize(
    ("headers", "user", "mode", "status", "reported"),
    [
        (BEARER, 1024, "enforce", 500, 0),
        (BEARER, 1024, "observe", 200, 1),
        (BEARER, None, "enforce", 200, 1),
        ({}, 1024, "enforce", 200, 0),  # a login
    ],
)
def test_nothing_runs_unlocked_in_silence(site, events, headers, user, mode, status, reported):
    def view(read):
        site.user = lambda: user
        site.bank.credit()
        site.bank.credit()
        return "bought"

    site.mode = mode
    assert site.serve(view)(headers).status_code == status
    assert (site.bank.gold(), len(reports(events))) == (2 * (status == 200), reported)


def test_a_write_before_lock_request_or_in_unchecked_is_not_reported(site, events):
    def log_a_visit(read):
        with site.locks.unchecked():
            site.bank.credit()
        return "ok"

    assert site.serve(buying(site, before=site.bank.credit))(BEARER).text == "2"
    assert (site.serve(log_a_visit)(BEARER).text, reports(events)) == ("ok", [])


def test_a_guests_cookie_is_not_enough_to_get_a_users_answer(site):
    users = [1024, 2048]

    def view(read):
        site.locks.lock_request(user := users.pop())
        return str(user)

    post, headers = site.serve(view), {**KEY, "Cookie": "cart=browser"}
    assert [post(headers).text for _ in range(2)] == ["2048", "1024"]


def test_a_guests_repeat_must_bring_the_same_credentials(site):
    post, headers = site.serve(lambda read: "logged in"), {**KEY, "Cookie": "cart=browser"}
    passwords = ["right", "right", "wrong"]
    assert [post({**headers, "Authorization": p}).status_code for p in passwords] == [200, 200, 422]


@pytest.mark.parametrize("user", [None, 1024])
def test_a_guests_lock_does_not_cover_a_late_user(site, events, user):
    def view(read):
        site.user = lambda: user
        site.bank.credit()
        return "ok"

    response = site.serve(view)({**BEARER, "Cookie": "cart=browser"})
    assert (response.status_code, site.bank.gold()) == ((500, 0) if user else (200, 1))
    assert reports(events) == []
