"""The game in examples/ runs."""

import subprocess
import sys

import pytest

from tests.support import PATIENCE, is_free, until_queued
from tests.support.examples import FORGET_ANSWERS, repeat_until_refused, sql
from tests.support.web import EXAMPLES

GAME = EXAMPLES / "game"


def play(python, *arguments):
    server = python("server.py", *arguments, cwd=GAME, stdout=subprocess.PIPE)
    port = server.stdout.readline().split()[-1]
    client = [sys.executable, "client.py", port]
    output = subprocess.check_output(client, cwd=GAME, text=True, timeout=PATIENCE)
    return [line.partition(": ")[2] for line in output.splitlines()]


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


def test_sigterm_lets_the_running_packet_finish_and_leaves_no_lock(python, server, locks, tmp_path):
    paused = f"""
import server, gevent, os, sqlalchemy

@sqlalchemy.event.listens_for(server.new_session, "before_commit")
def pause(db):
    while server.session.get().character_id and not os.path.exists({str(tmp_path / "go")!r}):
        gevent.sleep(0.01)

server.main()
"""
    arguments = ["--url", server.url, "--data", tmp_path]
    game = python("-c", paused, *arguments, cwd=GAME, stdout=subprocess.PIPE)
    script = f"""
from client import *
device = Device({game.stdout.readline().split()[-1]}, 1)
for serial in 7, 8:
    packet = Packet(region=KR, token=device.token, serial=serial, buy=Buy(item="potion"))
    wire.send(device._connection, packet)
for _ in range(2):
    reply = wire.receive(device._stream, Reply)
    print(reply.error or reply.gold, flush=True)
"""
    client = python("-c", script, cwd=GAME, stdout=subprocess.PIPE)
    until_queued(locks, user=("KR", 1))
    game.terminate()
    assert client.stdout.readline() == "try again\n"
    assert game.poll() is None and locks.inspect(("KR", 1)).holders
    (tmp_path / "go").touch()
    assert client.stdout.readline() == "90\n"
    assert game.wait(PATIENCE) == 0 and is_free(locks, ("KR", 1))
    assert sql(tmp_path / "KR.db", "SELECT name FROM items") == [("potion",)]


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
