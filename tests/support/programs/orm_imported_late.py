"""Builds the lock, and only then imports SQLAlchemy."""

import sys

from talk import say

from userlock import UserLock

locks = UserLock("memory://", region="KR")
with locks.hold(1):
    say(sorted({"django", "sqlalchemy"} & {*sys.modules}))

import sqlalchemy  # noqa: E402
from sqlalchemy.orm import Session, declarative_base  # noqa: E402


class Wallet(declarative_base()):
    __tablename__ = "wallets"
    id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)
    gold = sqlalchemy.Column(sqlalchemy.Integer)


engine = sqlalchemy.create_engine("sqlite://")
Wallet.metadata.create_all(engine)
with Session(engine) as session:
    session.add(Wallet(id=1, gold=100))
    session.commit()
    wallet = session.get(Wallet, 1)
    session.execute(sqlalchemy.text("UPDATE wallets SET gold = 70"))
    with locks.hold(1):
        say([sqlalchemy.__version__, wallet.gold])
        wallet.gold = 40
        session.commit()
    say(wallet.gold)
