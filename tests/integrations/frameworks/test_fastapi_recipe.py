"""The FastAPI recipe works as pasted, on uvicorn."""

import pytest
from fastapi import FastAPI

from tests.support import USER
from tests.support.actors import Holder
from tests.support.examples import FORGET_ANSWERS, sql
from tests.support.fastapi_recipe import post, start_fastapi
from tests.support.recipes import (
    SET_UPS,
    all_at_once,
    assert_three_are_sold,
    run_trial,
    save,
    wallet_in,
)
from userlock import LockUsageError


def test_twenty_purchases_with_the_lock_alone(python, run_python, server, locks, tmp_path):
    set_up = SET_UPS[0]  # stacks/ has the other, on each database
    save("fastapi.md", tmp_path, server.url, set_up)
    run_python("wallet.py")
    ports, url = start_fastapi(python, tmp_path), f"sqlite:///{tmp_path}/game.db"
    run_trial(lambda order, process: post(ports[process], order)[1], locks, url, set_up)

    # In one process, they are more than FastAPI has threads by default.
    sql(tmp_path / "game.db", "UPDATE players SET gold = 100, swords = 0")
    answers, _ = all_at_once(lambda order: post(ports[0], order)[1], locks, range(100, 160))
    assert_three_are_sold(answers)
    assert wallet_in(url) == (10, 3)


def test_refusals_and_the_errors_of_a_key(python, run_python, own_server, connect, tmp_path):
    changes = [('region="KR"', 'region="KR", wait=0')]
    save("fastapi.md", tmp_path, own_server.url, SET_UPS[1], changes)
    run_python("wallet.py")
    (port,) = start_fastapi(python, tmp_path, 1)

    def problem(key):
        status, document = post(port, key)
        return status, document["type"].removeprefix("urn:userlock:")

    with Holder(connect(own_server.url), USER):
        assert problem("a") == (429, "busy")
    assert post(port, "a") == post(port, '"a"') == (200, {"gold": 70})
    assert problem("a,b") == problem("x" * 256) == (400, "bad-key")
    sql(tmp_path / "game.db", FORGET_ANSWERS)
    assert problem("a") == (409, "answer-lost")
    own_server.stop()
    assert problem("b") == (503, "unavailable")
    assert wallet_in(f"sqlite:///{tmp_path}/game.db") == (70, 1)


def test_a_guard_above_the_routes_decorator_is_refused(user_lock):
    source = "@locks.guard(user='who')\n@app.post('/buy')\ndef buy(who: int): ..."
    with pytest.raises(LockUsageError, match="below that decorator"):
        exec(source, {"app": FastAPI(), "locks": user_lock})
