"""A shop in Flask. `USERLOCK_URL=memory:// flask --app examples/flask_shop run`, then:

curl -X POST -H 'Authorization: Bearer demo-token' http://127.0.0.1:5000/buy

The players are in flask_shop.sqlite3 beside this file, or in $SHOP_DATABASE. Delete it to start
again. Give gunicorn `--preload`, so that only one process creates the tables.
"""

import os
import time
from pathlib import Path

from flask import Flask, abort, g, request
from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from userlock import LockLost, UserLock, read_only
from userlock.integrations.flask import FlaskUserLock
from userlock.integrations.sqlalchemy import Database


class Base(DeclarativeBase):
    pass


class Player(Base):
    __tablename__ = "players"
    id: Mapped[int] = mapped_column(primary_key=True)
    token: Mapped[str] = mapped_column(unique=True)
    gold: Mapped[int] = mapped_column(default=100)
    swords: Mapped[int] = mapped_column(default=0)


path = os.environ.get("SHOP_DATABASE", Path(__file__).with_suffix(".sqlite3"))
engine = create_engine(f"sqlite:///{path}")

app = Flask(__name__)
database = Database(engine)
locks = UserLock(os.environ["USERLOCK_URL"], region="KR", database=database)
FlaskUserLock(locks, user=lambda: g.player.id).init_app(app)


@app.before_request
def authenticate():
    """The player is loaded before the lock, so userlock has the view read it again."""
    g.db = Session(engine)
    token = request.authorization and request.authorization.token
    g.player = g.db.scalar(select(Player).filter_by(token=token))
    if g.player is None:
        abort(401)


@app.teardown_request
def close_session(error):
    if "db" in g:
        g.db.close()


@app.errorhandler(LockLost)
def refuse(error):
    """The lock has failed, and another request committed first. This one was rolled back."""
    return {"error": "try again"}, 409


@app.post("/buy")
def buy():
    player = g.player
    if player.gold < 100:
        return {"error": "not enough gold"}, 402
    time.sleep(0.05)  # stands for slower work, during which the second tap arrives
    player.gold -= 100
    player.swords += 1
    g.db.commit()
    return {"gold": player.gold, "swords": player.swords}


@app.get("/profile")
@read_only
def profile():
    return {"gold": g.player.gold, "swords": g.player.swords}


def set_up_database():
    """A real project has migrations for this."""
    Base.metadata.create_all(engine)
    database.create_tables()
    with Session(engine) as db, db.begin():
        db.merge(Player(id=1024, token="demo-token"))
    engine.dispose()  # a forked worker must not inherit a connection


set_up_database()
