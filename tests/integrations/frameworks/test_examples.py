"""What is in examples/ runs, and so do the manual's pages that need other libraries."""

import subprocess
import sys

import pytest

from tests.support import PATIENCE
from tests.support.manual import DATABASE, FRAMEWORKS, OPERATIONS, examples_in
from tests.support.web import EXAMPLES, at_once, fetch

GAME = EXAMPLES / "game"


def play(python, *arguments):
    server = python("server.py", *arguments, cwd=GAME, stdout=subprocess.PIPE)
    port = server.stdout.readline().split()[-1]
    client = [sys.executable, "client.py", port]
    output = subprocess.check_output(client, cwd=GAME, text=True, timeout=PATIENCE)
    return [line.partition(": ")[2] for line in output.splitlines()]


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


@pytest.mark.parametrize("shop", ["flask_shop", "django_shop"])
def test_the_shops_sell_one_sword(gunicorn, shop):
    port = gunicorn(f"{shop}:app", "--threads", 4, cwd=EXAMPLES)
    token = {"Authorization": "Bearer demo-token"}
    assert fetch(port, "POST", "/buy")[0] == 401
    taps = at_once(lambda: fetch(port, "POST", "/buy", token)[0], count=4)
    assert sorted(taps) == [200, 402, 402, 402]
    assert fetch(port, "GET", "/profile", token)[1].strip() == b'{"gold":0,"swords":1}'


@pytest.mark.parametrize("page", [DATABASE, FRAMEWORKS, OPERATIONS], ids=lambda page: page.name)
def test_the_manual(server, tmp_path, page):
    # In a process of its own, as Django can be configured only once.
    script = "\n".join(["MIDDLEWARE, INSTALLED_APPS = [], []", *examples_in(page, server.url)])
    (tmp_path / "manual.py").write_text(script)
    subprocess.run([sys.executable, "manual.py"], cwd=tmp_path, check=True, timeout=PATIENCE)
