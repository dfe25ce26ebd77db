import io
from itertools import cycle

import pytest
from django.http import FileResponse

from tests.support.django_project import MIDDLEWARE

# isort: split
from bank.models import Player
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.wsgi import WSGIHandler
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.test import Client, RequestFactory, override_settings

from tests.support import OTHER, is_free, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.django_project import TOKEN, gold, ok
from tests.support.web import CREDITS, WORKERS, at_once, fetch
from userlock import LockLost, LockTimeout
from userlock.integrations.django import get_locks


@pytest.mark.parametrize("worker", WORKERS)
def test_concurrent_credits_under_gunicorn(worker, gunicorn, client, server, tmp_path):
    # Django's own thread-locals must not be made before the patch.
    runner = ["-m", "gevent.monkey", "--module"] if "gevent --preload" in worker else ["-m"]
    app = f"bank.project:application({server.url!r}, {str(tmp_path)!r})"
    port = gunicorn(app, *worker.split(), runner=runner)
    session = {"Cookie": f"sessionid={client.session.session_key}"}
    doors = cycle([("/session", session), ("/token", TOKEN), ("/token", session)])
    assert set(at_once(lambda: fetch(port, "GET", *next(doors)))) == {(200, b"")}
    assert gold() == CREDITS
    assert set(at_once(lambda: fetch(port, "GET", "/unlocked", TOKEN))) == {(200, b"")}
    assert CREDITS < gold() < 2 * CREDITS


def test_the_lock_spans_the_transaction_the_sessions_save_and_the_body(configure, client, locks):
    steps = []

    def note(step):
        steps.append((step, get_locks().current().locked))
        return b""

    def view(request):
        request.session.save = lambda: note("session")
        request.session["seen"] = True
        transaction.on_commit(lambda: note("commit"))
        return StreamingHttpResponse(map(note, ["body"]))

    configure(view, USER=lambda request: None if connection.in_atomic_block else request.user.pk)
    response = client.get("/")
    assert not is_free(locks)
    assert client.get("/").status_code == 429  # the same thread, and yet a stranger
    response.close()
    assert steps == [("commit", True), ("session", True)] and is_free(locks)

    client.get("/").getvalue()
    assert steps[-1] == ("body", True) and is_free(locks)


def test_a_response_that_other_middleware_replaces_still_releases(configure, client, locks):
    configure(lambda request: HttpResponse(headers={"ETag": '"1"'}))
    assert client.get("/", headers={"If-None-Match": '"1"'}).status_code == 304
    assert is_free(locks)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_releases(configure, client, locks, error):
    def view(request):
        raise error

    configure(view)
    with pytest.raises(error) as kept_alive:
        client.get("/")
    assert is_free(locks), kept_alive


def test_the_user_and_session_are_read_again_under_the_lock(configure, client, locks):
    configure(lambda r: HttpResponse(f"{r.user.gold} {r.session.get('cart')}"), WAIT=20)
    with Holder(locks):
        request = Task(client.get, "/")
        until_queued(locks)
        Player.objects.update(gold=7)
        session = client.session
        session["cart"] = "sword"
        session.save()
    assert request.result().content == b"7 sword"


def test_a_lost_lease_rolls_the_transaction_back(configure, client):
    committed = []

    def view(request):
        Player.objects.update(gold=7)
        transaction.on_commit(lambda: committed.append(True))
        until(lambda: get_locks().current().lost)
        return HttpResponse()

    configure(view, MAX_HOLD=0.2)
    with pytest.raises(LockLost):
        client.get("/")
    assert (gold(), committed) == (0, [])
    with transaction.atomic():
        Player.objects.update(gold=1)
    assert gold() == 1


def test_only_its_own_refusal_is_a_429(configure, client, locks):
    configure(lambda request: visit(get_locks(), OTHER))
    with Holder(locks, OTHER):
        with pytest.raises(LockTimeout):
            client.get("/")
        with Holder(locks):
            response = client.get("/")
    assert (response.json()["status"], response["Retry-After"]) == (429, "1")


def teapot(request, error):
    return HttpResponse(type(error).__name__, status=418) if request.GET else None


def test_the_refusal_can_be_replaced(configure, client, own_server):
    own_server.stop()
    configure(ok, URL=own_server.url, ON_REFUSAL=f"{__name__}.teapot")
    assert client.get("/?own").content == b"LockUnavailable"
    assert client.get("/").status_code == 503
    assert Client().get("/").status_code == 200  # anonymous


@pytest.mark.parametrize(
    ("settings", "check", "words"),
    [
        ({"middleware": MIDDLEWARE[::-1]}, "E002", "comes after"),
        ({"URL": None}, "E001", "URL is required"),
        ({"REGION": None}, "E001", "REGION is required"),
        ({"lease": 5}, "E001", "'lease' is not a setting"),
        ({"WAIT": "soon"}, "E001", "wait must be"),
        ({"USER": "bank.nothing"}, "E001", "nothing"),
        ({"USER": "pk"}, "E001", "user must be"),
    ],
)
def test_a_wrong_set_up_fails_the_checks_and_the_start(configure, settings, check, words):
    configure(**settings)
    assert {each.id for each in run_checks(tags=["userlock"])} == {f"userlock.{check}"}
    with pytest.raises(ImproperlyConfigured, match=words):
        get_wsgi_application()


def test_warnings(configure):
    assert run_checks(tags=["userlock"]) == []
    configure(middleware=[])
    with override_settings(INSTALLED_APPS=[]):
        found = {each.id for each in run_checks(tags=["userlock"])}
    assert found == {"userlock.W001", "userlock.W002"}


def test_a_response_that_is_never_closed_ends_with_the_next_request(configure, client, locks):
    configure(ok)
    request = RequestFactory().get("/", headers=TOKEN)
    request.COOKIES["sessionid"] = client.session.session_key
    handler = WSGIHandler()
    unclosed = handler.get_response(request)
    assert not is_free(locks)
    handler.get_response(RequestFactory().get("/"))
    assert is_free(locks), unclosed


def test_a_file_that_the_test_client_never_reads_ends_with_the_next_request(configure, client):
    configure(lambda request: FileResponse(io.BytesIO(b"receipt")))
    unread, second = client.get("/"), client.get("/")
    assert (second.getvalue(), unread.getvalue()) == (b"receipt", b"receipt")


def test_a_stream_that_the_server_fails_to_send_ends_with_the_next_request(configure, client):
    ran, streams = [], []

    def view(request):
        streams.append(StreamingHttpResponse(ran.append(each) or each for each in [b"body"]))
        return streams[-1]

    def serve(start_response):
        cookie = f"sessionid={client.session.session_key}"
        return WSGIHandler()(RequestFactory().get("/", HTTP_COOKIE=cookie).environ, start_response)

    configure(view)
    with pytest.raises(ZeroDivisionError):
        serve(lambda *_: 1 / 0)
    second = serve(lambda *_: None)
    assert (second.status_code, list(second)) == (200, [b"body"])
    second.close()
    with pytest.raises(LockLost):
        list(streams[0])
    assert ran == [b"body"]
