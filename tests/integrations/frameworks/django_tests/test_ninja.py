"""django-ninja: whose lock an operation takes, and its markers."""

import pytest

from tests.support.django_project import MIDDLEWARE

# isort: split
from bank.models import Player
from django.db import transaction
from django.test import Client
from django.urls import path
from ninja import NinjaAPI, Schema
from ninja.decorators import decorate_view
from ninja.security import APIKeyQuery, HttpBearer
from rest_framework.authtoken.models import Token

from tests.support import OTHER, until_queued
from tests.support.actors import Holder, Task
from userlock import locking, read_only
from userlock.integrations.django import audit, get_locks

BEARER = {"Authorization": "Bearer secret"}


class Bearer(HttpBearer):
    def __init__(self, give=lambda token: token.user):
        super().__init__()
        self.give, self.calls = give, 0

    def authenticate(self, request, token):
        self.calls += 1
        found = Token.objects.filter(key=token).first()
        return found and self.give(found)


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setenv("NINJA_SKIP_REGISTRY", "yes")
    return NinjaAPI(auth=Bearer(), openapi_url=None)


def whose(request):
    return str(get_locks().current().user)


@pytest.mark.parametrize(
    ("give", "settings", "user"),
    [
        (lambda token: token.user, {}, "KR:1024"),
        (lambda token: token, {}, "KR:1024"),
        (lambda token: {"id": 7}, {"USER": lambda request: request.auth["id"]}, "KR:7"),
        (lambda token: token, {"USER": lambda request: ("US", request.user.pk)}, "US:1024"),
        (lambda token: token, {"USER": lambda request: None}, "KR:1024"),
    ],
)
def test_whose_lock_it_takes(api, configure, give, settings, user):
    api.post("/", auth=(bearer := Bearer(give)))(whose)
    configure(path("", api.urls), **settings)
    assert Client().post("/", headers=BEARER).json() == user
    assert Client().post("/", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert bearer.calls == 2


def test_a_write_is_reported_if_the_key_names_no_user(api, configure):
    class Key(APIKeyQuery):
        def authenticate(self, request, key):
            return key

    events = []
    api.post("/", auth=Key())(lambda request: Player.objects.update(gold=1))
    configure(path("", api.urls), ON_EVENT=events.append)
    assert Client().post("/?key=secret").json() == 1
    assert [each.kind for each in events] == ["anonymous", "unlocked_write"]


def test_an_operation_without_authenticators_locks_the_sessions_user(api, configure, client):
    api.post("/", auth=None)(whose)
    configure(path("", api.urls))
    assert client.post("/").json() == "KR:1024"


def test_each_operation_has_its_markers_its_rule_and_its_line(api, configure, locks):
    class Gift(Schema):
        to: int

    @api.post("/gift")
    @locking(also=lambda request, gift: [gift.to], resources={"bag"})
    def give(request, gift: Gift):
        return get_locks().require(gift.to).locked

    api.get("/gift")(read_only(lambda request: "looked"))
    api.api_operation(["PUT", "DELETE"], "/gift")(lambda request: "changed")
    configure(path("", api.urls), RULES={"DELETE /gift": read_only})
    assert [line for line in audit() if "gift" in line[0]] == [
        ("DELETE /gift", "read-only"),
        ("GET /gift", "read-only"),
        ("POST /gift", "scoped"),
        ("PUT /gift", "locked"),
    ]

    def send(method, body='{"to": 2048}'):
        return Client().generic(method, "/gift", body, "application/json", headers=BEARER)

    assert (send("POST").json(), send("POST", "{").status_code) == (True, 400)
    with Holder(locks):
        assert [send(m).status_code for m in ("GET", "DELETE", "PUT")] == [200, 200, 429]
    with Holder(locks, OTHER):
        assert send("POST").status_code == 429
    configure(path("", api.urls), middleware=MIDDLEWARE[:-1])
    assert audit().count(("PUT /gift", "unlocked")) == 1


@pytest.mark.parametrize("kind", ["decorated", "hidden", "async"])
def test_other_kinds_of_operation_are_locked_and_authenticated_once(api, configure, locks, kind):
    def set_tenant(run):
        return lambda request: vars(request).update(tenant=1) or run(request)

    class TenantBearer(Bearer):
        def authenticate(self, request, token):
            return (kind != "decorated" or request.tenant) and super().authenticate(request, token)

    async def in_a_loop(request):
        return "ok"

    view = {"decorated": decorate_view(set_tenant)(lambda request: "ok"), "async": in_a_loop}
    api.post("/buy", auth=(bearer := TenantBearer()))(view.get(kind, lambda request: "ok"))
    found = next(each.callback for each in api.urls[0] if str(each.pattern) == "buy")
    transaction.non_atomic_requests(found)
    configure((lambda request: found(request)) if kind == "hidden" else found)
    assert Client().post("/", headers=BEARER).json() == "ok"
    with Holder(locks):
        assert Client().post("/", headers=BEARER).status_code == 429
    assert bearer.calls == 2


def test_a_user_who_is_deleted_during_the_wait_gets_a_403(api, configure, locks):
    api.post("/")(lambda request: request.auth.save())
    configure(path("", api.urls), WAIT=20)
    with Holder(locks):
        request = Task(Client().post, "/", headers=BEARER)
        until_queued(locks)
        Player.objects.all().delete()
    assert (request.result().status_code, Player.objects.count()) == (403, 0)
