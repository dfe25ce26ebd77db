"""Configures Django for this process, with checked commits. The tests swap its database."""

import io
from contextlib import contextmanager
from importlib.util import find_spec

import django
import pymysql
from django import db
from django.conf import settings
from django.core.management import call_command
from django.db import models, transaction
from django.test import override_settings

if not find_spec("MySQLdb"):
    pymysql.install_as_MySQLdb()
settings.configure(
    ALLOWED_HOSTS=["*"],
    SECRET_KEY="for tests",
    USE_TZ=False,
    INSTALLED_APPS=["django.contrib.sessions", "userlock.integrations.django.tables"],
    DATABASES={
        alias: {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        for alias in ("default", "other")
    },
    MIDDLEWARE=["userlock.integrations.django.UserLockMiddleware"],
    REST_FRAMEWORK={
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
        "UNAUTHENTICATED_USER": None,
    },
)
django.setup()

from userlock.integrations.django import get_locks  # noqa: E402

__all__ = ["db", "get_locks", "override_settings"]


class Wallet(models.Model):
    id = models.BigIntegerField(primary_key=True)
    gold = models.BigIntegerField()

    class Meta:
        app_label = "bank"
        db_table = "wallets"


@contextmanager
def configured(database, alias="default", **more):
    before = db.connections.settings[alias]
    db.connections.settings[alias] = {**before, **database, **more}
    db.connections[alias] = db.connections.create_connection(alias)
    try:
        yield
    finally:
        db.connections[alias].close()
        db.connections.settings[alias] = before
        del db.connections[alias]


def prune():
    call_command("userlock_prune", stdout=(output := io.StringIO()))
    return int(output.getvalue().split()[1])


class DjangoTransaction:
    savepoint = staticmethod(transaction.atomic)
    on_commit = staticmethod(transaction.on_commit)

    def load(self, number, *, for_update=False):
        wallets = Wallet.objects.select_for_update() if for_update else Wallet.objects
        return wallets.get(id=number)

    def save(self, wallet):
        wallet.save()

    def sql(self, statement):
        with db.connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else None
