"""Each web recipe, from the manual's text: twenty purchases at once from a wallet of 100.

They arrive at two processes, one with threads and one with gevent. All twenty have authenticated,
and so have loaded the wallet, before the first gets the lock.
"""

import json
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import cycle

import pytest
import websocket

from tests.support import PATIENCE, USER, is_free, until, until_queued
from tests.support.manual import ROOT, files_in
from tests.support.web import fetch

TOKEN = {"Authorization": "Bearer demo-token"}
JSON = {"Content-Type": "application/json"}
WORKERS = ["--threads 12", "--worker-class gevent"]

both_set_ups = pytest.mark.parametrize("has_database", [False, True], ids=["alone", "database"])


def save(folder, url, has_database, *pages):
    """The lock alone is what is left without `database=` and `once=`."""
    for path, code in [each for page in pages for each in files_in(ROOT / page, url).items()]:
        if not has_database:
            code = re.sub(r', (database=database|once=(True|"\w+"|Once\(.*?\)))', "", code)
            code = re.sub(r'    "(DATABASE|ONCE)":.*\n', "", code)
        # Other tests compete for the CPU, and a wait that ran out would prove nothing here.
        code = code.replace('region="KR"', 'region="KR", wait=60')
        code = code.replace('"REGION": "KR",', '"REGION": "KR", "WAIT": 60,')
        with (folder / path).open("a" if path.endswith("settings.py") else "w") as file:
            file.write(code)


def sql(path, statement):
    with closing(sqlite3.connect(path, timeout=PATIENCE)) as connection, connection:
        return connection.execute(statement).fetchall()


def assert_three_of_twenty_buy(buy, ports, locks, user, gold, has_database):
    """`buy(port, key)` gives the gold that is left, or None if there was too little."""
    with ThreadPoolExecutor(20) as pool, locks.hold(user):
        sent = [pool.submit(buy, port, f"key-{n}") for n, port in enumerate(ports * 10)]
        until(lambda: len(locks.inspect(user).waiters) == 20 or any(s.done() for s in sent), 50)
        assert [each.result() for each in sent if each.done()] == []
    left = [each.result() for each in sent]
    assert (sorted(filter(None, left)), gold()) == ([10, 40, 70], 10)
    if has_database:
        other_ports = cycle(reversed(ports))
        assert [buy(next(other_ports), f"key-{n}") for n in range(20)] == left


def posting(path, login):
    def buy(port, key):
        status, body = fetch(port, "POST", path, {**login, "Idempotency-Key": key})
        assert status in (200, 402), body
        return json.loads(body).get("gold")

    return buy


@pytest.fixture(scope="module")
def new_database(tmp_path_factory):
    """The folder that `flask --app shop init-db` makes."""
    save(folder := tmp_path_factory.mktemp("shop"), "memory://", True, "docs/flask.md")
    subprocess.run([sys.executable, "-m", "flask", "--app=shop", "init-db"], cwd=folder, check=True)
    return folder / "instance"


@pytest.fixture
def flask_shop(tmp_path, server, gunicorn, locks, has_database, monkeypatch, new_database):
    """Serves a recipe that starts from shop.py. It gives the ports, and the check."""
    monkeypatch.setenv("SECRET_KEY", "for tests, and long enough to sign a token")
    pages = ["docs/flask.md", "docs/graphql.md", "docs/websockets.md"]
    save(tmp_path, server.url, has_database, *pages)
    shutil.copytree(new_database, tmp_path / "instance")

    def query(statement):
        return sql(tmp_path / "instance" / "shop.db", statement)

    def serve(module):
        ports = [gunicorn(f"{module}:app", *each.split(), cwd=tmp_path) for each in WORKERS]
        return ports, lambda buy: assert_three_of_twenty_buy(
            buy, ports, locks, USER, lambda: query("SELECT gold FROM player")[0][0], has_database
        )

    serve.query = query
    return serve


@both_set_ups
def test_flask_login(flask_shop):
    ports, check = flask_shop("login_shop")
    with closing(HTTPConnection("127.0.0.1", ports[0], timeout=60)) as connection:
        connection.request("POST", "/login", headers=TOKEN)
        cookie = connection.getresponse().getheader("Set-Cookie").partition(";")[0]
    assert fetch(ports[0], "POST", "/buy")[0] == 401
    check(posting("/buy", {"Cookie": cookie}))


@both_set_ups
def test_flask_jwt_extended(flask_shop):
    ports, check = flask_shop("jwt_shop")
    token = json.loads(fetch(ports[0], "POST", "/login", TOKEN)[1])["access_token"]
    assert fetch(ports[0], "POST", "/buy")[0] == 401
    check(posting("/buy", {"Authorization": f"Bearer {token}"}))


@both_set_ups
def test_strawberry(flask_shop, locks):
    def ask(port, query, key="unused"):
        headers = {**TOKEN, **JSON, "Idempotency-Key": key}
        status, body = fetch(port, "POST", "/graphql", headers, json.dumps({"query": query}))
        assert status == 200, body
        return json.loads(body)["data"] or {}

    def buy(port, key):
        return ask(port, "mutation { buy }", key).get("buy")

    ports, check = flask_shop("graphql_shop")
    flask_shop.query("UPDATE player SET gold = 0")
    assert buy(ports[0], "again") is None
    flask_shop.query("UPDATE player SET gold = 130")
    assert buy(ports[1], "again") == 100  # the failure was not stored
    with locks.hold(USER, wait=PATIENCE):
        assert ask(ports[0], "{ gold }") == {"gold": 100}
    check(buy)


@both_set_ups
def test_websockets(flask_shop, locks):
    @contextmanager
    def connect(port):
        url = f"ws://127.0.0.1:{port}/play"
        socket = websocket.create_connection(url, 60, header=TOKEN, http_no_proxy=["*"])
        try:
            yield socket
        finally:
            # Without a close frame. simple-websocket answers one while gunicorn closes the socket,
            # so its answer can reach the next client that gets the same file descriptor.
            socket.shutdown()

    def buy(port, key):
        with connect(port) as socket:
            socket.send(json.dumps({"request_id": key}))
            reply = json.loads(socket.recv())
        assert reply.get("error") != "try again"
        return reply.get("gold")

    ports, check = flask_shop("websocket_shop")
    with connect(ports[1]) as idle:
        check(buy)
        idle.send("{}")
        assert json.loads(idle.recv()) == {"error": "not enough gold"}
        assert is_free(locks)


DJANGO_SET_UP = """
from django.core.management import call_command

call_command("startproject", "mysite", ".")
call_command("startapp", "shop")
"""
DJANGO_PLAYER = """
from django.contrib.auth.models import User
from django.core.management import call_command
from shop.models import Wallet

call_command("makemigrations", "shop")
call_command("migrate")
Wallet.objects.create(user=User.objects.create_user("ann", password="pw"), token="demo-token")
"""
DJANGO_ADDITIONS = {
    "urls.py": "from django.urls import include\n"
    'urlpatterns += [path("", include("shop.rest")), path("", include("shop.api"))]\n',
    "settings.py": 'PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]\n',
}

# Work that outlives its request, and that a worker's exit would cut off with its lock still held.
BACKGROUND = """
import pathlib, threading, time
from userlock import LockUnavailable

def work():
    with locks.hold(2048):
        try:
            while True:
                locks.inspect(2048)
                time.sleep(0.01)
        except LockUnavailable:  # the lock is being closed
            pathlib.Path("finished").touch()

threading.Thread(target=work, daemon=True).start()
"""


def start_django(folder, run_python, url, has_database):
    run_python("-c", DJANGO_SET_UP)
    save(folder, url, has_database, "docs/django.md")
    for name, code in DJANGO_ADDITIONS.items():
        with (folder / "mysite" / name).open("a") as file:
            file.write(code)
    run_python("manage.py", "shell", "-c", DJANGO_PLAYER)


@both_set_ups
def test_ninja_and_simplejwt(tmp_path, run_python, server, gunicorn, locks, has_database):
    def query(statement):
        return sql(tmp_path / "db.sqlite3", statement)

    def gold():
        return query("SELECT gold FROM shop_wallet")[0][0]

    start_django(tmp_path, run_python, server.url, has_database)
    ports = [gunicorn("mysite.wsgi", *each.split(), cwd=tmp_path) for each in WORKERS]
    credentials = json.dumps({"username": "ann", "password": "pw"})
    token = json.loads(fetch(ports[0], "POST", "/rest/login", JSON, credentials)[1])["access"]
    for path, login in [("/api/buy", TOKEN), ("/rest/buy", {"Authorization": f"Bearer {token}"})]:
        query("UPDATE shop_wallet SET gold = 100")
        query("DELETE FROM userlock_receipts")
        assert fetch(ports[0], "POST", path)[0] == 401
        assert_three_of_twenty_buy(
            posting(path, login), ports, locks, ("KR", 1), gold, has_database
        )
    with locks.hold(("KR", 1), wait=PATIENCE):
        assert json.loads(fetch(ports[1], "GET", "/api/balance", TOKEN)[1]) == {"gold": 10}


@pytest.mark.parametrize("framework", ["flask", "django"])
def test_a_worker_that_stops_leaves_no_lock(
    framework, tmp_path, run_python, server, gunicorn, locks
):
    if framework == "flask":
        save(tmp_path, server.url, True, "docs/flask.md")
        run_python("-m", "flask", "--app=wallet", "init-db")
        imports, user = "from wallet import app as application, locks", USER
        path = "/buy"
    else:
        start_django(tmp_path, run_python, server.url, True)
        imports = "from mysite.wsgi import application\n"
        imports += "from userlock.integrations.django import get_locks\nlocks = get_locks()"
        path, user = "/api/buy", ("KR", 1)
    (tmp_path / "served.py").write_text(imports + BACKGROUND)
    port = gunicorn("served:application", "--threads", 2, cwd=tmp_path)
    until(lambda: not is_free(locks, ("KR", 2048)))
    with ThreadPoolExecutor() as pool, locks.hold(user):
        purchase = pool.submit(posting(path, TOKEN), port, "key")
        until_queued(locks, 1, user)
        gunicorn.process.send_signal(signal.SIGTERM)
    assert (purchase.result(), gunicorn.process.wait(PATIENCE)) == (70, 0)
    assert is_free(locks, user) and is_free(locks, ("KR", 2048))
    assert (tmp_path / "finished").exists()
