"""Whole requests that add to a wallet, set up as the recipes for Flask and Django have it."""

import io
import itertools
import json
import sys
from uuid import uuid4
from wsgiref.util import setup_testing_defaults

from .lines import time_on_demand

WAYS = ["No protection", "`SELECT … FOR UPDATE`", "The lock alone", "Checked commits", "`once`"]
UNPROTECTED, FOR_UPDATE, LOCK_ALONE, CHECKED, ONCE = WAYS
USERS = range(1, 51)

urlpatterns = []


def flask_app(way, redis_url, url):
    """Returns the WSGI application, and the headers with which each user logs in."""
    from flask import Flask, g, request
    from sqlalchemy import create_engine, select
    from sqlalchemy.orm import Session

    from .models import Player, Wallet

    app, engine = Flask(__name__), create_engine(url)
    if way not in (UNPROTECTED, FOR_UPDATE):
        from userlock import UserLock
        from userlock.integrations.flask import FlaskUserLock
        from userlock.integrations.sqlalchemy import Database

        database = None if way == LOCK_ALONE else Database(engine)
        locks = UserLock(redis_url, region="KR", database=database)
        FlaskUserLock(locks, user=lambda: g.player.id, once=way == ONCE).init_app(app)

    @app.before_request
    def authenticate():
        g.db = Session(engine)
        token = request.headers["Authorization"].removeprefix("Bearer ")
        g.player = g.db.scalar(select(Player).filter_by(token=token))

    @app.teardown_request
    def close_session(_):
        g.db.close()

    @app.post("/credit")
    def credit():
        wallet = g.db.get(Wallet, g.player.id, with_for_update=way == FOR_UPDATE or None)
        gold = wallet.gold = wallet.gold + 1
        g.db.commit()
        return {"gold": gold}

    return app, [{"HTTP_AUTHORIZATION": f"Bearer {user}"} for user in USERS]


def django_app(way, redis_url, url):
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application

    database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres"}
    database |= {"HOST": "127.0.0.1", "PORT": url.rpartition(":")[2].partition("/")[0]}
    apps = [f"django.contrib.{each}" for each in ("auth", "contenttypes", "sessions")]
    middleware = [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ]
    userlock = {"URL": redis_url, "REGION": "KR", "ONCE": way == ONCE}
    if way not in (UNPROTECTED, FOR_UPDATE):
        middleware.append("userlock.integrations.django.UserLockMiddleware")
    if way in (CHECKED, ONCE):
        apps.append("userlock.integrations.django.tables")
        userlock["DATABASE"] = "default"
    settings.configure(
        ALLOWED_HOSTS=["127.0.0.1"],
        DATABASES={"default": {**database, "ATOMIC_REQUESTS": True, "CONN_MAX_AGE": None}},
        DEBUG_PROPAGATE_EXCEPTIONS=True,
        INSTALLED_APPS=apps,
        MIDDLEWARE=middleware,
        ROOT_URLCONF=__name__,
        SECRET_KEY="bench",
        USERLOCK=userlock,
    )
    app = get_wsgi_application()

    from django.contrib.auth.decorators import login_required
    from django.db import models
    from django.http import JsonResponse
    from django.urls import path

    class Wallet(models.Model):
        id = models.BigIntegerField(primary_key=True)
        gold = models.BigIntegerField()

        class Meta:
            app_label, db_table = "bench", "wallets"

    @login_required
    def credit(request):
        wallets = Wallet.objects.select_for_update() if way == FOR_UPDATE else Wallet.objects
        wallet = wallets.get(id=request.user.pk)
        wallet.gold += 1
        wallet.save()
        return JsonResponse({"gold": wallet.gold})

    urlpatterns.append(path("credit", credit))
    return app, _django_logins()


def _django_logins():
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import Client

    for app in ("auth", "sessions"):
        call_command("migrate", app, verbosity=0)
    logins = []
    for user in USERS:
        (client := Client()).force_login(User.objects.get_or_create(id=user, username=user)[0])
        logins.append({"HTTP_COOKIE": f"sessionid={client.cookies['sessionid'].value}"})
    return logins


def sender(framework, way, redis_url, url):
    """Each call of the result is one request, of the next user and with a new key."""
    app, logins = {"Flask": flask_app, "Django": django_app}[framework](way, redis_url, url)
    logins, body = itertools.cycle(logins), b'{"amount": 1}'
    request = {"REQUEST_METHOD": "POST", "PATH_INFO": "/credit", "CONTENT_LENGTH": str(len(body))}
    setup_testing_defaults(request)

    def start_response(status, *_):
        assert status == "200 OK", status

    def send():
        own = {"wsgi.input": io.BytesIO(body), "HTTP_IDEMPOTENCY_KEY": str(uuid4())}
        response = app({**request, **next(logins), **own}, start_response)
        assert b"gold" in b"".join(response)
        response.close()

    return send


if __name__ == "__main__":
    time_on_demand(sender(*map(json.loads, sys.argv[1:])))
