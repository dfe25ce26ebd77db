"""A site with the manual's settings for browsers on sync workers. Its views have no markers."""

import os

import redis
from flask import Flask, request

from userlock import UserLock, read_only
from userlock.integrations.flask import FlaskUserLock

URL = os.environ["USERLOCK_URL"]
app = Flask(__name__)
locks = UserLock(URL, region="KR", max_waiters=1, wait=60)
rules = {"GET *": read_only}
FlaskUserLock(locks, user=lambda: None, guest_cookie="cart", rules=rules).init_app(app)


@app.route("/<gate>", methods=["GET", "POST"])
def view(gate):
    """Stays inside until the test opens its gate."""
    with redis.Redis.from_url(URL, socket_timeout=None) as client:
        client.pipeline().incr(f"inside {gate}").expire(f"inside {gate}", 60).execute()
        if request.args:
            client.blpop(gate, 60)
    return "ok"
