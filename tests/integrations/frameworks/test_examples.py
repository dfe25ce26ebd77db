"""What is in examples/ runs."""

import http.client
import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from urllib.parse import urlencode

import pytest

from tests.support import PATIENCE
from tests.support.web import EXAMPLES, at_once, fetch

GAME = EXAMPLES / "game"
SHOPS = ["flask_shop", "django_shop"]
TOKEN = {"Authorization": "Bearer demo-token"}
CHECKOUT = "/checkout?token=demo-token"
# This leaves what a worker leaves if it is killed between its commit and its answer.
FORGET_ANSWERS = "UPDATE userlock_receipts SET answer = NULL"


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
        "90 gold left, and ['potion']",
        "ok, not enough gold",
        "ok, no mail",
        "ok, not enough gold",
        "logged in elsewhere",
        "0 gold, and ['sword']",
    ]


def test_the_game_without_the_lock_gives_a_sword_away(python):
    assert play(python, "--no-lock")[-1].endswith("['sword', 'sword']")


def test_the_game_without_the_lock_sells_a_resent_purchase_twice(python):
    assert play(python, "--no-lock")[0] == "80 gold left, and ['potion', 'potion']"


@pytest.fixture
def run_client(python, server, tmp_path):
    """Runs a script that has the client's names and a game's `port`, and gives its lines."""
    arguments = ["--url", server.url, "--data", tmp_path]
    game = python("server.py", *arguments, cwd=GAME, stdout=subprocess.PIPE)
    start = f"from client import *\nport = {game.stdout.readline().split()[-1]}\n"

    def run(script):
        client = [sys.executable, "-c", start + script]
        return subprocess.check_output(client, cwd=GAME, text=True, timeout=PATIENCE).splitlines()

    return run


def test_a_resent_mail_claim_or_gift_gets_the_first_reply(run_client, tmp_path):
    script = """
device = Device(port, 1)
for command in {"claim_mail": ClaimMail()}, {"gift": Gift(recipient_id=2, gold=30)}:
    device.loses_next_reply = True
    (reply,) = device.tap(**command)
    print(reply.error or reply.gold)
"""
    assert run_client(script) == ["150", "120"]
    assert sql(tmp_path / "KR.db", "SELECT gold FROM characters ORDER BY id") == [(120,), (130,)]


def test_a_serial_is_new_again_after_a_login(run_client):
    script = 'for _ in range(2): print(Device(port, 1).tap(buy=Buy(item="potion"))[0].gold)'
    assert run_client(script) == ["90", "80"]


@pytest.mark.parametrize(
    ("serial", "replies"), [(7, ["90", "90", "serial reused"]), (0, ["90", "80", "no such item"])]
)
def test_a_serial_names_one_purchase_unless_it_is_unset(run_client, serial, replies):
    script = f"""
device = Device(port, 1)
device.serials = itertools.repeat({serial})
for item in "potion", "potion", "shield":
    (reply,) = device.tap(buy=Buy(item=item))
    print(reply.error or reply.gold)
"""
    assert run_client(script) == replies


def test_a_resent_purchase_whose_reply_was_not_kept_is_not_sold_again(run_client, tmp_path):
    buy = """
device = Device(port, 1)
device.serials = itertools.repeat(7)
device.tap(buy=Buy(item="potion"))
"""
    data = tmp_path / "KR.db"
    forget_and_resend = f"""
import sqlite3
sqlite3.connect({str(data)!r}, isolation_level=None).execute({FORGET_ANSWERS!r})
print(device.tap(buy=Buy(item="potion"))[0].error)
"""
    assert run_client(buy + forget_and_resend) == ["already done"]
    assert sql(data, "SELECT name FROM items") == [("potion",)]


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
devices[0].serials = devices[1].serials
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
        assert set(others) <= {402, 503}
        assert sql(data, "SELECT gold, swords FROM players") == [(0, 1)]
        return 503 in others

    repeat_until_refused(tap_four_times)


@pytest.fixture(params=SHOPS)
def shop_port(request, gunicorn, tmp_path):
    data = f"--env=SHOP_DATABASE={tmp_path / 'shop.db'}"
    return gunicorn(f"{request.param}:app", "--threads", 4, data, cwd=EXAMPLES)


def new_form(port):
    page = fetch(port, "GET", CHECKOUT)[1].decode()
    return dict(re.findall(r'type="hidden" name="(.+?)" value="(.+?)"', page))


def submit(port, form):
    """Gives the status, the JSON body, and whether it was a replay."""
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("POST", CHECKOUT, urlencode(form), headers)
        response = connection.getresponse()
        return response.status, json.load(response), "Idempotent-Replayed" in response.headers


def test_a_form_whose_payment_timed_out_is_finished_and_charged_once(shop_port, tmp_path):
    form, data = new_form(shop_port), tmp_path / "shop.db"
    assert submit(shop_port, form)[0] == 504
    assert sql(data, "SELECT paid, gold FROM orders, players") == [(False, 100)]

    repeats = at_once(lambda: submit(shop_port, form), count=3)
    assert [each[:2] for each in repeats] == [(200, {"gold": 200, "charge": "charge-1"})] * 3
    assert sorted(each[2] for each in repeats) == [False, True, True]
    assert sql(data, "SELECT paid, gold FROM orders, players") == [(True, 200)]


def test_each_form_is_a_new_order(shop_port):
    for gold, charge in (200, "charge-1"), (300, "charge-2"):
        form = new_form(shop_port)
        assert submit(shop_port, form)[0] == 504
        assert submit(shop_port, form) == (200, {"gold": gold, "charge": charge}, False)


def test_a_paid_order_whose_answer_was_not_kept_gives_no_more_gold(shop_port, tmp_path):
    form = new_form(shop_port)
    assert [submit(shop_port, form)[0] for _ in range(2)] == [504, 200]
    sql(tmp_path / "shop.db", FORGET_ANSWERS)
    assert submit(shop_port, form) == (200, {"gold": 200, "charge": "charge-1"}, False)


def test_a_form_without_its_key_orders_nothing(shop_port, tmp_path):
    assert [submit(shop_port, form)[0] for form in ({}, {"form_key": ""})] == [400, 400]
    assert sql(tmp_path / "shop.db", "SELECT * FROM orders") == []
