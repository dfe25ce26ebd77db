"""The applications that tests serve, and a client for them."""

import http.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

APPS = Path(__file__).parent / "apps"


EXAMPLES = Path(__file__).parents[2] / "examples"


CREDITS = 200


WORKERS = [
    "--workers 3",
    "--workers 2 --threads 8 --preload",
    "--workers 2 --worker-class gevent",
    "--workers 2 --worker-class gevent --preload",
]


def fetch(port, method, path, headers=None, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def at_once(call, count=CREDITS):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: call(), range(count)))
