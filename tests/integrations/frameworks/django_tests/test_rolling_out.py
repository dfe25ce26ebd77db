"""Rules, guests and modes in Django, and living with other packages."""

import subprocess
import sys
from contextlib import closing, nullcontext

import pytest

from tests.support.django_project import MIDDLEWARE, TOKEN, gold, ok

# isort: split
import celery
from bank.models import Player
from django.conf.urls.i18n import i18n_patterns
from django.core.checks import run_checks
from django.core.handlers.wsgi import WSGIHandler
from django.db import connections, transaction
from django.db.backends.signals import connection_created
from django.http import HttpResponse, StreamingHttpResponse
from django.test import Client, RequestFactory, override_settings
from django.urls import include, path, re_path
from django.utils import translation
from django.views import View
from rest_framework.decorators import api_view

from tests.support import USER, until
from tests.support.actors import Holder
from userlock import LockLost, locking, read_only
from userlock.integrations.celery import UserLockTask
from userlock.integrations.django import audit, get_locks
from userlock.testing import assert_runs_in_turn


class Basket(View):
    get = post = staticmethod(ok)


def test_rules_show_in_the_audit_and_the_checks_and_apply(configure, client, locks):
    shop = [path("basket/", Basket.as_view()), re_path(r"^item/(?P<id>[0-9]+)$", ok)]
    rules = {
        "* /shop/basket/": locking(shared=True),
        "GET /shop/*": read_only,
        "GET /sohp": read_only,
    }
    configure(re_path("^shop/", include(shop)), RULES=rules)
    assert audit() == [
        ("* /shop/item/(?P<id>[0-9]+)$", "locked"),
        ("GET /shop/basket/", "scoped"),
        ("GET /shop/item/(?P<id>[0-9]+)$", "read-only"),
        ("POST /shop/basket/", "scoped"),
        ("GET /sohp", "unmatched rule"),
    ]
    assert [each.id for each in run_checks(tags=["userlock"])] == ["userlock.W003"]
    with Holder(locks):
        requests = [("GET", "item/1"), ("HEAD", "item/1"), ("POST", "item/1"), ("GET", "basket/")]
        statuses = [client.generic(method, f"/shop/{to}").status_code for method, to in requests]
    assert statuses == [200, 200, 429, 429]


@pytest.mark.parametrize("active", ["en", "fr"])
def test_a_rule_applies_in_every_language(configure, client, locks, active):
    rules = dict.fromkeys(["GET /en/pay/", "GET /fr/pay/", "HEAD /en/pay/"], read_only)
    middleware = ["django.middleware.locale.LocaleMiddleware", *MIDDLEWARE]
    languages = {"LANGUAGE_CODE": "en-us", "LANGUAGES": [("en", "English"), ("fr", "French")]}
    configure(*i18n_patterns(path("pay/", Basket.as_view())), middleware=middleware, RULES=rules)
    with override_settings(**languages), translation.override(active):
        assert audit() == [
            ("GET /en/pay/", "read-only"),
            ("POST /en/pay/", "locked"),
            ("GET /fr/pay/", "unmatched rule"),
            ("HEAD /en/pay/", "shadowed rule"),
        ]
        assert [each.id for each in run_checks(tags=["userlock"])] == ["userlock.W003"] * 2
        with Holder(locks):
            assert client.get(f"/{active}/pay/").status_code == 200


def test_a_rule_for_head_shows_in_the_audit(configure):
    configure(ok, path("basket/", Basket.as_view()), RULES={"HEAD *": read_only})
    assert [name for name, kind in audit() if kind == "read-only"] == ["HEAD /", "HEAD /basket/"]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_only_enforcing_cuts_off_a_stream_that_outlives_its_lock(configure, client, mode):
    configure(lambda request: StreamingHttpResponse(iter([b"late"])), MODE=mode)
    cookie = f"sessionid={client.session.session_key}"
    environ = RequestFactory().get("/", headers={"Cookie": cookie}).environ
    first, second = (WSGIHandler()(dict(environ), lambda *_: None) for _ in range(2))
    with closing(first), closing(second):
        with pytest.raises(LockLost) if mode == "enforce" else nullcontext():
            assert list(first) == [b"late"]


def test_a_guest_is_locked_by_its_cookie(configure, client):
    configure(ok, GUEST_COOKIE="csrftoken")
    guest = Client()
    with Holder(get_locks(), get_locks().guest("abc")):
        assert guest.post("/").status_code == 200
        guest.cookies["csrftoken"] = client.cookies["csrftoken"] = "abc"
        assert (guest.post("/").status_code, client.post("/").status_code) == (429, 200)


def observe(user, label):
    return "observe"


def test_an_observer_that_loses_its_lease_rolls_nothing_back(configure, client):
    def view(request):
        Player.objects.update(gold=7)
        until(lambda: get_locks().current().lost)
        return HttpResponse()

    configure(view, MODE=f"{__name__}.observe", MAX_HOLD=0.1)
    assert (client.get("/").status_code, gold()) == (200, 7)


def test_a_function_view_that_drf_spectacular_has_wrapped(configure, locks):
    from drf_spectacular.utils import extend_schema, extend_schema_view

    described = extend_schema_view(get=extend_schema(summary="It only reads."))
    configure(described(api_view(["GET"])(read_only(lambda request: HttpResponse()))))
    with Holder(locks):
        assert Client().get("/", headers=TOKEN).status_code == 200


@pytest.mark.skipif(celery.VERSION < (5, 4), reason="delay_on_commit came with Celery 5.4")
def test_a_task_keeps_delay_on_commit(locks):
    jobs, ran = celery.Celery(task_cls="celery.contrib.django.task:DjangoTask", fixups=[]), []
    jobs.conf.task_always_eager = True

    @jobs.task(base=UserLockTask, locks=locks, user=lambda item: USER, shared=False)
    def deliver(item):
        ran.append((item, locks.current().locked))

    with transaction.atomic():
        deliver.delay_on_commit("sword")
        assert ran == []
    assert (ran, hasattr(deliver, "nothing")) == ([("sword", True)], False)


def test_assert_runs_in_turn_says_why_and_closes_its_connections(configure, client):
    opened = set()

    def note(connection, **_):
        opened.add(connection)

    configure(ok, WAIT=20)
    connection_created.connect(note)
    responses = assert_runs_in_turn(get_locks(), 1024, client.get, "/")
    assert [each.status_code for each in responses] == [200, 200]
    assert [each.connection for each in opened if each is not connections["default"]] == [None] * 2
    with pytest.raises(AssertionError, match=r"404.*failed before"):
        assert_runs_in_turn(get_locks(), 1024, client.get, "/missing")
    with pytest.raises(AssertionError, match="had no user"):
        assert_runs_in_turn(get_locks(), 1024, Client().get, "/")


def test_importing_it_fails_no_check_in_a_project_that_does_not_use_it(tmp_path):
    script = """
import django, django.conf, django.core.checks
django.conf.settings.configure()
django.setup()
from userlock.integrations.django import get_locks
print(django.core.checks.run_checks())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[]\n"
    with override_settings(USERLOCK=None):
        assert [each.id for each in run_checks(tags=["userlock"])] == ["userlock.E001"]
