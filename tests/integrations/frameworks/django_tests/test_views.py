import io

import pytest

from tests.support.django_project import MIDDLEWARE

# isort: split
from django.core.management import call_command
from django.test import Client
from django.urls import include, path
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.authentication import BaseAuthentication
from rest_framework.decorators import action, api_view, parser_classes
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.generics import CreateAPIView
from rest_framework.parsers import BaseParser, MultiPartParser
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.versioning import QueryParameterVersioning
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet

from tests.support import OTHER
from tests.support.actors import Holder
from tests.support.django_project import TOKEN, ok
from userlock import locking, read_only
from userlock.integrations.django import audit, get_locks


def test_a_request_that_fails_authentication_takes_no_lock(configure, locks, client):
    configure(api_view(["POST"])(ok))
    with Holder(locks):
        assert Client().post("/", headers={"Authorization": "Token wrong"}).status_code == 403
        assert Client().post("/").status_code == 403
        assert "CSRF" in client.post("/").json()["detail"]
        assert Client().post("/", headers=TOKEN).status_code == 429
    assert Client(enforce_csrf_checks=True).post("/", headers=TOKEN).status_code == 200


@pytest.mark.parametrize("kind", ["application/x-recipient", "multipart"])
def test_also_may_read_the_body_and_the_view_still_gets_it(configure, locks, kind):
    class RecipientParser(BaseParser):
        media_type = "application/x-recipient"

        def parse(self, stream, media_type, context):
            return {"to": stream.read().decode()}

    @api_view(["POST"])
    @parser_classes([RecipientParser, MultiPartParser])
    @locking(also=lambda request: [request.data["to"]])
    def gift(request):
        return Response(get_locks().require(request.data["to"]).user.id)

    configure(gift)
    body = {"data": {"to": 2048}} if kind == "multipart" else {"data": "2048", "content_type": kind}
    assert Client().post("/", headers=TOKEN, **body).json() == "2048"


def test_markers_and_their_audit(configure, locks):
    @read_only
    class Mail(View):
        get = staticmethod(ok)

    class Inherits(Mail):
        pass

    class Items(ViewSet):
        @read_only
        def list(self, request):
            return Response()

        def create(self, request):
            return Response()

        @action(methods=["post"], detail=True)
        @locking(resources={"bag"})
        def drop(self, request, pk):
            return Response()

    router = SimpleRouter(use_regex_path=False)
    router.register("items", Items, basename="items")
    configure(
        path("api/", include(router.urls)),
        path("inherits", Inherits.as_view()),
        path("mail", Mail.as_view()),
        path("above", read_only(api_view()(ok))),
        path("plain", ok),
    )
    expected = [
        ("* /plain", "locked"),
        ("GET /above", "read-only"),
        ("GET /api/items/", "read-only"),
        ("GET /inherits", "locked"),
        ("GET /mail", "read-only"),
        ("POST /api/items/", "locked"),
        ("POST /api/items/<str:pk>/drop/", "scoped"),
    ]
    assert audit() == expected
    call_command("userlock_audit", stdout=(printed := io.StringIO()))
    assert printed.getvalue().splitlines() == [f"{kind:<10} {name}" for name, kind in expected]

    client = Client(headers=TOKEN)
    with Holder(locks, resources={"mail"}):
        responses = [client.head("/api/items/"), client.post("/api/items/1/drop/")]
        assert [each.status_code for each in responses] == [200, 200]
        assert client.post("/api/items/").status_code == 429

    configure(ok, middleware=MIDDLEWARE[:-1])
    assert audit() == [("* /", "unlocked")]


def test_a_generic_views_marker_is_found_where_people_put_it(configure):
    class Gift(CreateAPIView):
        @locking(also=lambda request: [request.data["to"]])
        def create(self, request):
            return Response(get_locks().require(OTHER).locked)

    configure(Gift.as_view())
    as_json = {"headers": TOKEN, "content_type": "application/json"}
    assert Client().post("/", {"to": 2048}, **as_json).json() is True
    assert Client().post("/", "{", **as_json).status_code == 400


def test_a_subclass_inherits_no_read_only_dispatch(configure):
    @method_decorator(read_only, name="dispatch")
    class Look(View):
        get = staticmethod(ok)

    class Touch(Look):
        post = staticmethod(ok)

    configure(path("look", Look.as_view()), path("touch", Touch.as_view()))
    assert {("GET /look", "read-only"), ("POST /touch", "locked")} <= set(audit())


def test_a_view_that_a_plain_function_hides_is_locked_as_it_authenticates(configure, locks):
    view = api_view()(lambda request: Response(get_locks().require(1024).locked))
    configure(lambda request: view(request))
    assert Client().get("/", headers=TOKEN).json() is True
    with Holder(locks):
        assert Client().get("/", headers=TOKEN).status_code == 429


def test_an_authenticator_runs_once_and_sees_what_it_would_see_in_the_view(configure, player):
    seen = []

    class Versioned(BaseAuthentication):
        def authenticate(self, request):
            seen.append((request.version, request.accepted_renderer.format))
            if request.version != "2":
                raise AuthenticationFailed
            return player, "token"

    class Who(APIView):
        authentication_classes, versioning_class = (Versioned,), QueryParameterVersioning

        def get(self, request):
            by = type(request.successful_authenticator).__name__
            return Response([by, request.auth, request._request.user is request.user is player])

    configure(Who.as_view())
    assert Client().get("/?version=2").json() == ["Versioned", "token", True]
    assert Client().get("/?version=1").status_code == 403
    assert seen == [("2", "json"), ("1", "json")]
