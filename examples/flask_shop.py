"""A shop in Flask. `USERLOCK_URL=memory:// flask --app examples/flask_shop run`, then:

curl -X POST -H 'Authorization: Bearer demo-token' http://127.0.0.1:5000/buy
"""

import os
import time

from flask import Flask, abort, g, request

from userlock import UserLock, read_only
from userlock.integrations.flask import FlaskUserLock

TOKENS = {"demo-token": 1024}
players = {1024: {"gold": 100, "swords": 0}}  # stands for your database

app = Flask(__name__)
locks = UserLock(os.environ["USERLOCK_URL"], region="KR")
FlaskUserLock(locks, user=lambda: g.character_id).init_app(app)


@app.before_request
def authenticate():
    g.character_id = TOKENS.get(request.authorization and request.authorization.token)
    if g.character_id is None:
        abort(401)


@app.post("/buy")
def buy():
    player = players[g.character_id]
    gold = player["gold"]
    if gold < 100:
        return {"error": "not enough gold"}, 402
    time.sleep(0.05)  # the database's round trip, in which the second tap arrives
    player.update(gold=gold - 100, swords=player["swords"] + 1)
    return player


@app.get("/profile")
@read_only
def profile():
    return players[g.character_id]
