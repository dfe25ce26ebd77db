"""What is in examples/ runs, and so do the manual's pages that need other libraries."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from tests.support import PATIENCE
from tests.support.manual import DATABASE, FRAMEWORKS, ONCE, OPERATIONS, examples_in
from tests.support.web import EXAMPLES, at_once, fetch

GAME = EXAMPLES / "game"
SHOPS = ["flask_shop", "django_shop"]
TOKEN = {"Authorization": "Bearer demo-token"}


def play(python, *arguments):
    server = python("server.py", *arguments, cwd=GAME, stdout=subprocess.PIPE)
    port = server.stdout.readline().split()[-1]
    client = [sys.executable, "client.py", port]
    output = subprocess.check_output(client, cwd=GAME, text=True, timeout=PATIENCE)
    return [line.partition(": ")[2] for line in output.splitlines()]


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def repeat_until_refused(attempt):
    """On a busy machine, taps that are sent together may still be served one after the other."""
    deadline = time.monotonic() + PATIENCE
    while not attempt():
        assert time.monotonic() < deadline, "no commit was refused"


def test_the_game_serves_one_of_each_double_tap(python, server):
    assert play(python, "--url", server.url) == [
        "ok, not enough gold",
        "ok, no mail",
        "ok, not enough gold",
        "logged in elsewhere",
        "0 gold, and ['sword']",
    ]


def test_the_game_without_the_lock_gives_a_sword_away(python):
    assert play(python, "--no-lock")[-1].endswith("['sword', 'sword']")


def test_a_superseded_login_sends_nothing_to_redis(python, server):
    game = python("server.py", "--url", server.url, cwd=GAME, stdout=subprocess.PIPE)
    script = f"""
from client import *
old, new = [Device({game.stdout.readline().split()[-1]}, 1) for _ in range(2)]
print(old.tap(buy=Buy(item="potion"))[0].error)
"""
    connections = server.connections_made()
    output = subprocess.check_output([sys.executable, "-c", script], cwd=GAME, timeout=PATIENCE)
    assert output == b"logged in elsewhere\n"
    assert server.connections_made() == connections


def test_two_games_that_share_no_lock_sell_one_sword(python, tmp_path):
    def start():
        arguments = ["--url", "memory://", "--data", tmp_path]
        game = python("server.py", *arguments, cwd=GAME, stdout=subprocess.PIPE)
        return game.stdout.readline().split()[-1]

    script = f"""
from concurrent.futures import ThreadPoolExecutor
from client import *
devices = [Device({start()}, 1), Device({start()}, 1)]
devices[0].token = devices[1].token
for (reply,) in ThreadPoolExecutor().map(lambda each: each.tap(buy=Buy(item="sword")), devices):
    print(reply.error or "ok")
"""
    data = tmp_path / "KR.db"

    def double_tap():
        sql(data, "UPDATE characters SET gold = 100")
        sql(data, "DELETE FROM items")
        client = [sys.executable, "-c", script]
        output = subprocess.check_output(client, cwd=GAME, text=True, timeout=PATIENCE)
        replies = set(output.splitlines())
        assert replies in ({"ok", "try again"}, {"ok", "not enough gold"})
        assert sql(data, "SELECT gold FROM characters WHERE id = 1") == [(0,)]
        assert sql(data, "SELECT name FROM items") == [("sword",)]
        return "try again" in replies

    repeat_until_refused(double_tap)


@pytest.mark.parametrize("shop", SHOPS)
def test_the_shops_sell_one_sword(gunicorn, shop, tmp_path):
    data = f"--env=SHOP_DATABASE={tmp_path / 'shop.db'}"
    port = gunicorn(f"{shop}:app", "--threads", 4, data, cwd=EXAMPLES)
    assert fetch(port, "POST", "/buy")[0] == 401
    taps = at_once(lambda: fetch(port, "POST", "/buy", TOKEN)[0], count=4)
    assert sorted(taps) == [200, 402, 402, 402]
    assert fetch(port, "GET", "/profile", TOKEN)[1].strip() == b'{"gold":0,"swords":1}'


@pytest.mark.parametrize("shop", SHOPS)
def test_shop_workers_that_share_no_lock_sell_one_sword(gunicorn, shop, tmp_path):
    data = tmp_path / "shop.db"
    environment = ["--env=USERLOCK_URL=memory://", f"--env=SHOP_DATABASE={data}"]
    port = gunicorn(f"{shop}:app", "--preload", "--workers", 4, *environment, cwd=EXAMPLES)
    assert fetch(port, "GET", "/profile", TOKEN)[0] == 200

    def tap_four_times():
        sql(data, "UPDATE players SET gold = 100, swords = 0")
        first, *others = sorted(at_once(lambda: fetch(port, "POST", "/buy", TOKEN)[0], count=4))
        assert first == 200
        assert set(others) <= {402, 409}
        assert sql(data, "SELECT gold, swords FROM players") == [(0, 1)]
        return 409 in others

    repeat_until_refused(tap_four_times)


@pytest.mark.parametrize(
    "page", [DATABASE, FRAMEWORKS, ONCE, OPERATIONS], ids=lambda page: page.name
)
def test_the_manual(server, tmp_path, page):
    # In a process of its own, as Django can be configured only once.
    script = "\n".join(["MIDDLEWARE, INSTALLED_APPS = [], []", *examples_in(page, server.url)])
    (tmp_path / "manual.py").write_text(script)
    subprocess.run([sys.executable, "manual.py"], cwd=tmp_path, check=True, timeout=PATIENCE)
