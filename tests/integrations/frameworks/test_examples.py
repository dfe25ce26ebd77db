"""The shops in examples/ run."""

import http.client
import json
import re
from contextlib import closing
from urllib.parse import urlencode

import pytest

from tests.support import PATIENCE
from tests.support.examples import FORGET_ANSWERS, repeat_until_refused, sql
from tests.support.web import EXAMPLES, at_once, fetch

SHOPS = ["flask_shop", "django_shop"]
TOKEN = {"Authorization": "Bearer demo-token"}
CHECKOUT = "/checkout?token=demo-token"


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
