"""A session on the server loses no update, whichever requests of its user overlap."""

import pickle

import pytest

from tests.support.django_project import MIDDLEWARE, TOKEN

# isort: split
from bank.models import Player
from django.contrib.auth import login
from django.db import connection
from django.db.transaction import non_atomic_requests
from django.http import HttpResponse
from django.test import Client, override_settings

from tests.support import is_free, until_queued
from tests.support.actors import Holder, Task
from userlock import read_only
from userlock.integrations.django import get_locks


@pytest.fixture(autouse=True)
def save_every_request():
    with override_settings(SESSION_SAVE_EVERY_REQUEST=True):
        yield


def put(client, **values):
    """As the holder of the lock would, in a thread of its own."""

    def save():
        (session := client.session).update(values)
        session.save()
        connection.close()

    Task(save).result()


def count(request):
    request.session["count"] = request.session.get("count", 0) + 1
    return HttpResponse()


@pytest.mark.parametrize("how", ["middleware", "lock_request", "guard"])
def test_waiters_each_add_to_the_session(configure, client, locks, how):
    def view(request):
        user = request.user.pk
        if how == "guard":
            return get_locks().guard(count, user=lambda request: user)(request)
        get_locks().lock_request(user)
        return count(request)

    middleware = MIDDLEWARE[:-1] if how == "guard" else MIDDLEWARE
    settings = {"USER": lambda request: None} if how == "lock_request" else {}
    configure(non_atomic_requests(view), middleware=middleware, WAIT=20, **settings)
    cookie = {"Cookie": f"sessionid={client.session.session_key}"}
    with Holder(locks):
        requests = [Task(Client().post, "/", headers=cookie) for _ in range(5)]
        until_queued(locks, 5)
    assert [each.result().status_code for each in requests] == [200] * 5
    assert client.session["count"] == 5 and is_free(locks)


def test_a_refused_request_does_not_save_it(configure, client, locks):
    def on_refusal(request, error):
        request.session["refused"] = True
        put(client, cart="sword")

    configure(count, ON_REFUSAL=on_refusal)
    with Holder(locks):
        assert client.post("/").status_code == 429
    assert (client.session["cart"], "refused" in client.session) == ("sword", False)


@pytest.mark.parametrize("own", [{}, {"seen": True}])
def test_a_read_only_request_saves_only_its_own_changes(configure, client, own):
    @read_only
    def view(request):
        assert "cart" not in request.session
        put(client, cart="sword")
        request.session.update(own)
        return HttpResponse()

    configure(non_atomic_requests(view))
    client.get("/")
    assert {"cart": "sword", **own}.items() <= client.session.items()


def test_a_login_is_no_unlocked_write(configure):
    def view(request):
        if request.GET:
            login(request, Player.objects.get())
        Player.objects.update(gold=1)
        return HttpResponse()

    events = []
    configure(view, ON_EVENT=events.append)
    for query, reports in [("?login", 0), ("", 1)]:
        Client().post(f"/{query}", headers=TOKEN)
        assert [each.kind for each in events].count("unlocked_write") == reports


def test_a_waiter_does_not_delete_the_cookie_of_a_session_that_has_a_new_key(
    configure, client, locks
):
    configure(non_atomic_requests(lambda request: HttpResponse()), WAIT=20)
    with override_settings(SESSION_SAVE_EVERY_REQUEST=False):
        with Holder(locks):
            waiter = Task(client.post, "/")
            until_queued(locks)
            client.session.cycle_key()
        assert (waiter.result().status_code, dict(waiter.result().cookies)) == (200, {})


def test_a_session_can_be_pickled(configure, client):
    configure(lambda request: HttpResponse(len(pickle.loads(pickle.dumps(request.session)).keys())))
    assert int(client.post("/").content) == len(client.session.keys())
