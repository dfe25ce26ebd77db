"""A shop in Flask. `USERLOCK_URL=memory:// flask --app examples/flask_shop run`, then:

curl -X POST -H 'Authorization: Bearer demo-token' http://127.0.0.1:5000/buy

To buy gold by card, open http://127.0.0.1:5000/checkout?token=demo-token in a browser. The payment
times out. Reload as often as you like: the order is finished, and the card is charged once.

The players are in flask_shop.sqlite3 beside this file, or in $SHOP_DATABASE. Delete it to start
again. Give gunicorn `--preload`, so that only one process creates the tables.
"""

import os
import time
from pathlib import Path
from uuid import uuid4

from flask import Flask, abort, g, request
from sqlalchemy import ForeignKey, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from userlock import LockLost, Once, UserLock, locking, read_only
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


class Order(Base):
    __tablename__ = "orders"
    player_id: Mapped[int] = mapped_column(ForeignKey("players.id"), primary_key=True)
    form_key: Mapped[str] = mapped_column(primary_key=True)
    paid: Mapped[bool] = mapped_column(default=False)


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
    # A real shop gives a browser a session cookie, and keeps tokens out of its URLs.
    token = request.authorization.token if request.authorization else request.args.get("token")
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
    return {"error": "try again"}, 503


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


FORM = """<form method="post">
<input type="hidden" name="form_key" value="{key}"><button>Buy 100 gold by card</button>
</form>"""
charges = {}


def charge_card(idempotency_key):
    """Stands for a payment provider, which charges once for each key. Its first reply is lost."""
    if idempotency_key not in charges:
        charges[idempotency_key] = f"charge-{len(charges) + 1}"
        raise TimeoutError
    return charges[idempotency_key]


@app.get("/checkout")
@read_only
def show_form():
    # The key is new each time, so that each form is a new order.
    return FORM.format(key=uuid4())


def finish_order():
    """A repeat runs this in place of the view, if the order was committed but not answered."""
    order = g.db.get(Order, (g.player.id, request.form["form_key"]))
    try:
        charge = charge_card(idempotency_key=f"{order.player_id}/{order.form_key}")
    except TimeoutError:  # a 5xx is not kept as the answer
        return {"error": "the payment timed out, so send the form again"}, 504
    if not order.paid:  # a worker may have died between this commit and its answer
        order.paid = True
        g.player.gold += 100
        g.db.commit()
    return {"gold": g.player.gold, "charge": charge}


@app.post("/checkout")
@locking(once=Once(lambda: request.form.get("form_key"), required=True, recover=finish_order))
def checkout():
    # This commits before the payment, so that no charge is ever without an order.
    g.db.add(Order(player_id=g.player.id, form_key=request.form["form_key"]))
    g.db.commit()
    return finish_order()


def set_up_database():
    """A real project has migrations for this."""
    Base.metadata.create_all(engine)
    database.create_tables()
    with Session(engine) as db, db.begin():
        db.merge(Player(id=1024, token="demo-token"))
    engine.dispose()  # a forked worker must not inherit a connection


set_up_database()
