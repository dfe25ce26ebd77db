"""Whole Django requests on PostgreSQL, with the lock alone and with checked commits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import ModuleType

import pytest

from tests.support import until, until_queued
from tests.support.actors import Holder, Task
from tests.support.django_bank import Wallet, get_locks, override_settings

# isort: split
from django.db import connections
from django.http import HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect
from django.test import Client
from django.urls import path
from ninja import NinjaAPI, Schema
from ninja.security import HttpBearer
from rest_framework.authentication import BaseAuthentication
from rest_framework.decorators import api_view, authentication_classes
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.response import Response

from userlock import Once, locking

pytestmark = pytest.mark.only("django")
on_sqlite = pytest.mark.only("sqlite")
both_set_ups = pytest.mark.parametrize("database", [None, "default"], ids=["alone", "database"])


@pytest.fixture
def serve(open_bank, monkeypatch):
    monkeypatch.setenv("NINJA_SKIP_REGISTRY", "yes")

    def serve(*patterns, **settings):
        urls = ModuleType("urls")
        urls.urlpatterns = [path("", each) if callable(each) else each for each in patterns]
        stack.enter_context(override_settings(ROOT_URLCONF=urls))
        return open_bank(django={"ATOMIC_REQUESTS": True}, wait=60, **settings)

    with ExitStack() as stack:
        yield serve


def post(to="/", **more):
    try:
        return Client().post(to, **more)
    finally:
        connections.close_all()


def spend(wallet):
    if wallet.gold < 30:
        return HttpResponse(status=402)
    wallet.gold -= 30
    wallet.save()
    return HttpResponse()


def load_wallet(request):
    request.wallet = Wallet.objects.get(id=1024)
    return request.wallet.id


class WalletToken(HttpBearer):
    def authenticate(self, request, token):
        return Wallet.objects.get(id=token)


def locked_by_the_middleware():
    return path("<id>", lambda request, id: spend(request.wallet)), load_wallet


def locked_by_a_guard():
    buy = lambda wallet: get_locks().guard(spend, user=lambda w: w.id)(wallet)  # noqa: E731
    return path("<id>", lambda request, id: buy(Wallet.objects.get(id=id))), lambda request: None


def locked_by_lock_request():
    def view(request, id):
        wallet = Wallet.objects.get(id=id)
        get_locks().lock_request(id)  # as the URL spells it
        return spend(wallet)

    return path("<id>", view), lambda request: None


def locked_by_ninja():
    api = NinjaAPI(auth=WalletToken())
    api.post("/{number}")(lambda request, number: spend(request.auth))
    return path("", api.urls), lambda request: request.auth.id


@pytest.mark.only("postgresql-rr")  # where an old snapshot would do harm too
@both_set_ups
@pytest.mark.parametrize(
    "site", [locked_by_the_middleware, locked_by_a_guard, locked_by_lock_request, locked_by_ninja]
)
def test_twenty_waiters_hold_no_connection_and_three_buy(serve, db, database, site):
    def count_connections():
        return db.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'waiter'")

    def buy(number):
        return post(f"/{'0' * (number % 2)}1024", headers={"Authorization": "Bearer 1024"})

    pattern, user = site()
    locks = serve(pattern, user=user, database=database).locks
    connections.settings["default"]["OPTIONS"]["application_name"] = "waiter"
    db.sql("UPDATE wallets SET gold = 100")
    with ThreadPoolExecutor(20) as pool, Holder(locks):
        sent = [pool.submit(buy, number) for number in range(20)]
        until_queued(locks, 20)
        until(lambda: count_connections() == [(0,)])
    assert sorted(each.result().status_code for each in sent) == [200] * 3 + [402] * 17
    assert db.gold() == 10


class OneTimeToken(BaseAuthentication, HttpBearer):
    """A token is a row, which its use deletes."""

    def authenticate(self, request, token=None):
        if Wallet.objects.filter(id=2048).delete()[0]:
            request.shop = "main"
            wallet = Wallet.objects.get(id=1024)
            return wallet if token else (wallet, None)
        if token is None:
            raise AuthenticationFailed
        return None


@pytest.mark.only("postgresql")
@both_set_ups
@pytest.mark.parametrize("mode", ["enforce", "observe", "off"])
@pytest.mark.parametrize("library", ["rest_framework", "ninja"])
def test_a_one_time_token_works_once(serve, db, database, mode, library):
    def view(request):
        wallet = request.auth or request.user
        return HttpResponse(f"{request.shop} {wallet.gold}")

    (api := NinjaAPI(auth=OneTimeToken())).post("/ninja")(view)
    rest_view = api_view(["POST"])(authentication_classes([OneTimeToken])(lambda r: view(r)))
    patterns = path("rest_framework", rest_view), path("", api.urls)
    user = lambda request: (request.auth or request.user).id  # noqa: E731
    locks = serve(*patterns, user=user, database=database, mode=mode).locks
    login = {"headers": {"Authorization": "Bearer token"}}
    if mode == "enforce":
        with Holder(locks):
            first = Task(post, f"/{library}", **login)
            until_queued(locks)
            db.sql("UPDATE wallets SET gold = 7")  # the waiter has locked no row
    else:
        db.sql("UPDATE wallets SET gold = 7")
        first = Task(post, f"/{library}", **login)
    assert first.result().content == b"main 7"
    assert post(f"/{library}", **login).status_code in (401, 403)


@on_sqlite
def test_ninjas_once_and_recover_get_the_parsed_arguments(serve, db):
    class Order(Schema):
        key: str
        price: int

    def recover(request, order):
        return {"recovered": order.price}

    api = NinjaAPI(auth=WalletToken())

    @api.post("/")
    @locking(once=Once(lambda request, order: order.key, recover=recover))
    def buy(request, order: Order):
        Wallet.objects.filter(id=1024).update(gold=request.auth.gold - order.price)
        return {"bought": order.price} if order.price < 10 else HttpResponse(status=504)

    def send(**order):
        login = {"Authorization": "Bearer 1024"}
        return post(data=order, content_type="application/json", headers=login)

    serve(path("", api.urls), user=lambda request: request.auth.id)
    assert [send(key="a", price=1).json() for _ in range(2)] == [{"bought": 1}] * 2
    assert (send(key="b", price=10).status_code, send(key="c").status_code) == (504, 422)
    assert [send(key="b", price=10).json() for _ in range(2)] == [{"recovered": 10}] * 2
    assert db.gold() == -11


@on_sqlite
def test_a_late_recover_of_rest_framework_is_rendered(serve, db):
    @api_view(["POST"])
    @locking(once=Once(recover=lambda request: Response("recovered")))
    def buy(request):
        get_locks().lock_request(1024)
        Wallet.objects.filter(id=1024).update(gold=1)
        return Response(status=504)

    serve(buy, user=lambda request: None)
    responses = [post(headers={"Idempotency-Key": "k"}) for _ in range(3)]
    assert [each.content for each in responses] == [b"", b'"recovered"', b'"recovered"']


@on_sqlite
def test_views_of_one_name_get_their_own_answers(serve):
    def module_with_a_webhook(name):
        names = {"__name__": name, "HttpResponse": HttpResponse, "calls": []}
        exec(
            "def webhook(request): return calls.append(1) or HttpResponse([__name__, *calls])",
            names,
        )
        return path(
            name, locking(once=Once(lambda request: "event-1", payload=False))(names["webhook"])
        )

    serve(module_with_a_webhook("cards"), module_with_a_webhook("mail"), user=lambda request: 1024)
    answers = [post(to).content for to in ("/cards", "/mail") * 2]
    assert answers == [b"cards1", b"mail1"] * 2


@on_sqlite
@pytest.mark.parametrize("permanent", [False, True])
def test_a_replayed_redirect_is_a_redirect(serve, permanent):
    serve(lambda request: redirect("/done?é", permanent=permanent), user=lambda _: 1024, once=True)
    first, again = [post(headers={"Idempotency-Key": "k"}) for _ in range(2)]
    assert (type(again), again.url, again.status_code) == (
        type(first),
        first.url,
        first.status_code,
    )
    assert again["Idempotent-Replayed"] and isinstance(again, HttpResponseRedirect) != permanent
