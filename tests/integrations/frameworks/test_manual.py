"""The manual's recipes work as pasted, and its pages that need a framework run."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import USER, until_queued
from tests.support.manual import NEED_FRAMEWORKS, TESTING, examples_in, files_in
from tests.support.web import fetch

TOKEN = {"Authorization": "Bearer demo-token"}


@pytest.mark.parametrize("page", NEED_FRAMEWORKS, ids=lambda page: page.name)
def test_the_examples_of_a_page(server, tmp_path, paste, run_python, page):
    # In a process of its own, as Django can be configured only once.
    script = "\n".join(["MIDDLEWARE, INSTALLED_APPS = [], []", *examples_in(page, server.url)])
    (tmp_path / "manual.py").write_text(script)
    paste("flask.md")  # which the examples of adapters.md add to
    run_python("manual.py")


def assert_the_wallet_works(port, login, locks, user):
    """Three requests queue in three workers, and one of them repeats another's key."""

    def buy(key):
        status, body = fetch(port, "POST", "/buy", {**login, "Idempotency-Key": key})
        return status, json.loads(body).get("gold")

    with ThreadPoolExecutor() as pool, locks.hold(user):
        purchases = []
        for key in ("a", "a", "b"):
            purchases.append(pool.submit(buy, key))
            until_queued(locks, len(purchases), user)
        assert json.loads(fetch(port, "GET", "/balance", login)[1]) == {"gold": 100}
    assert [each.result() for each in purchases] == [(200, 70), (200, 70), (200, 40)]
    assert [buy("c"), buy("d")] == [(200, 10), (402, None)]


FLASK_REFUSAL = """
from userlock.testing import rival_commit
from wallet import app, locks

with rival_commit(locks, 1024):
    response = app.test_client().post("/buy", headers={"Authorization": "Bearer demo-token"})
assert response.status_code == 503, response
"""


def test_the_flask_recipe(paste, run_python, gunicorn, locks, server, tmp_path):
    paste("flask.md")
    run_python("-m", "flask", "--app", "wallet", "init-db")
    run_python("-c", FLASK_REFUSAL)
    (tmp_path / "test_wallet.py").write_text(files_in(TESTING, server.url)["test_wallet.py"])
    assert "1 passed" in run_python("-m", "pytest", "test_wallet.py")
    port = gunicorn("wallet:app", "--preload", "--workers", 4, cwd=tmp_path)
    assert fetch(port, "POST", "/buy")[0] == 401
    assert_the_wallet_works(port, TOKEN, locks, USER)


DJANGO_LOGIN = """
from django.contrib.auth.models import User
from django.test import Client
from shop.models import Wallet

user, client = User.objects.create_user("ann"), Client()
Wallet.objects.create(user=user)
client.force_login(user)
print("sessionid=" + client.cookies["sessionid"].value)
"""


def test_the_django_recipe(paste, run_python, gunicorn, locks, tmp_path):
    run_python("-m", "django", "startproject", "mysite", ".")
    run_python("manage.py", "startapp", "shop")
    paste("django.md")
    run_python("manage.py", "makemigrations", "shop")
    run_python("manage.py", "migrate")
    assert "Ran 2 tests" in run_python("manage.py", "test")

    session = re.search(r"sessionid=\w+", run_python("manage.py", "shell", "-c", DJANGO_LOGIN))[0]
    login = {"Cookie": f"{session}; csrftoken={'x' * 32}", "X-CSRFToken": "x" * 32}
    port = gunicorn("mysite.wsgi", "--preload", "--workers", 4, cwd=tmp_path)
    assert_the_wallet_works(port, login, locks, ("KR", 1))


def test_the_wsgi_recipe(paste, gunicorn, tmp_path):
    paste("wsgi.md")
    port = gunicorn("wsgi_shop:application", cwd=tmp_path)
    assert fetch(port, "POST", "/buy", TOKEN) == (200, b"locked")
    assert fetch(port, "GET", "/leaderboard", TOKEN) == (200, b"not locked")
    assert fetch(port, "POST", "/buy")[0] == 401


GRPC_CALLS = """
import grpc
from grpc_shop import locks, server

buy = grpc.unary_unary_rpc_method_handler(lambda *_: str(locks.current().user).encode())
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Shop", {"Buy": buy})])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
    call = channel.unary_unary("/shop.Shop/Buy")
    assert call(b"", metadata=[("authorization", "demo-token")]) == b"KR:1024"
    assert call.future(b"").code() is grpc.StatusCode.UNAUTHENTICATED
server.stop(None).wait()
"""


def test_the_grpc_recipe(paste, run_python):
    paste("grpc.md")
    run_python("-c", GRPC_CALLS)
