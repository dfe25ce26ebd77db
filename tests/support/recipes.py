"""The one trial that every stack's recipe must pass: 20 purchases at once, and gold for three."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sqlalchemy import NullPool, create_engine, text

from . import PATIENCE, until
from .manual import ROOT, files_in

ORDERS = range(20)
SET_UPS = ["the lock alone", "database="]
_WITHOUT_DATABASE = [
    (r"(?m)^(from .* import Database|database = Database\(.*| +database.create_tables\(\))\n", ""),
    (r"database\.connect\(", "open_connection("),
    (r", database=database", ""),
    (r'\bonce="?\w+"?', "once=None"),
]


def save(page, folder, url, set_up, changes=()):
    """Save a page's files. `changes` are pairs of a text that must be there, and its new one."""
    files = files_in(ROOT / "docs" / page, url)
    for old, new in changes:
        assert old in "".join(files.values())
        files = {path: code.replace(old, new) for path, code in files.items()}
    for path, code in files.items():
        for pattern, new in _WITHOUT_DATABASE if set_up == SET_UPS[0] else ():
            code = re.sub(pattern, new, code)
        if "/" not in path:
            (folder / path).write_text(code)


def until_listening(port):
    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    until(is_listening, 3 * PATIENCE)
    return port


def wallet_in(url):
    with create_engine(url, poolclass=NullPool).connect() as connection:
        return tuple(connection.execute(text("SELECT gold, swords FROM players")).one())


def all_at_once(buy, locks, orders=ORDERS):
    """They all queue, in two processes, so each has read the full wallet if it reads early."""
    with ThreadPoolExecutor(len(orders)) as pool, locks.hold(("KR", 1024), wait=PATIENCE):
        answers = [pool.submit(buy, order) for order in orders]

        def waiters():
            assert [each.result() for each in answers if each.done()] == []
            found = locks.inspect(("KR", 1024)).waiters
            return len(found) == len(orders) and found

        processes = {each.pid for each in until(waiters)}
    return [each.result() for each in answers], len(processes)


def assert_three_are_sold(answers):
    assert sorted(each["gold"] for each in answers if "gold" in each) == [10, 40, 70]
    refused = [[*each.values()] for each in answers if "gold" not in each]
    assert refused == [["not enough gold"]] * (len(answers) - 3)


def run_trial(buy, locks, database_url, set_up):
    """`buy(order, process)` gives the answer of process 0 or 1, as a dictionary."""
    answers, processes = all_at_once(lambda order: buy(order, order % 2), locks)
    assert processes == 2
    assert_three_are_sold(answers)
    if set_up != SET_UPS[0]:
        assert [buy(order, 1 - order % 2) for order in ORDERS] == answers
    assert wallet_in(database_url) == (10, 3)
