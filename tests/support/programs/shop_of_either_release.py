"""Handlers that both this code and the release 0.2 can run. It calls the one that it is told to."""

import logging
from decimal import Decimal

from sqlalchemy import create_engine, text
from talk import arguments, listen, say

import userlock
from userlock import Once, UserLock, UserLockError
from userlock.integrations import sqlalchemy as integration

logging.disable()
engine = create_engine(arguments[0])
# Each process has a lock of its own, so only the tables keep the two apart.
locks = UserLock("memory://", region="KR", database=integration.Database(engine))


def sql(statement):
    with engine.begin() as connection:
        connection.execute(text(statement))


def credit():
    sql("UPDATE wallets SET gold = gold + 1 WHERE id = 1024")


def pause():
    say("paused")
    listen()


@locks.guard(user=lambda *_: 1024, once="key")
def buy(key, item, is_paused=False):
    sql("SELECT 1")
    if is_paused:
        pause()
    credit()
    return {"item": item}


@locks.guard(user=lambda *_: 1024, once=Once("key", payload="item"))
def rent(key, item):
    credit()
    return item


@locks.guard(user=lambda *_: 1024, once="key")
def quote(key):
    credit()
    return Decimal(1)


def write(user, resources, is_paused):
    with locks.hold(user, resources=resources):
        sql("SELECT 1")
        if is_paused:
            pause()
        credit()
    return "written"


say([userlock.__file__, integration.__file__])
while order := listen():
    name, *given = order
    try:
        say(str(globals()[name](*given)))
    except UserLockError as error:
        say(type(error).__name__)
