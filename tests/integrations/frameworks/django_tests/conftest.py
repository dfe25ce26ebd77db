from contextlib import ExitStack
from types import ModuleType

import pytest

from tests.support.django_project import MIDDLEWARE

# isort: split
from bank.models import Player
from django.core.management import call_command
from django.db import connection
from django.test import Client, override_settings
from django.urls import path
from rest_framework.authtoken.models import Token


@pytest.fixture(autouse=True)
def player(tmp_path):
    connection.settings_dict["NAME"] = tmp_path / "bank.db"
    connection.cursor().execute("PRAGMA journal_mode = WAL")
    connection.cursor().execute("PRAGMA synchronous = OFF")
    call_command("migrate", run_syncdb=True, verbosity=0)
    player = Player.objects.create(pk=1024, username="player")
    Token.objects.create(user=player, key="secret")
    yield player
    connection.close()


@pytest.fixture
def configure(server):
    with ExitStack() as stack:

        def configure(*patterns, middleware=MIDDLEWARE, **settings):
            urls = ModuleType("urls")
            urls.urlpatterns = [path("", each) if callable(each) else each for each in patterns]
            settings = {"URL": server.url, "REGION": "KR", "WAIT": 0, **settings}
            stack.enter_context(
                override_settings(ROOT_URLCONF=urls, MIDDLEWARE=middleware, USERLOCK=settings)
            )

        yield configure


@pytest.fixture
def client(player):
    client = Client(enforce_csrf_checks=True)
    client.force_login(player)
    return client
