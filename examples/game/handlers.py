"""The game's rules. They read, decide and write, and take no lock themselves."""

import secrets
from contextvars import ContextVar
from dataclasses import dataclass

from database import Database
from game_pb2 import Buy, ClaimMail, Gift, Login, Reply, ShowProfile

from userlock import locking, read_only

PRICES = {"sword": 100, "potion": 10}
SET_GOLD = "UPDATE characters SET gold = ? WHERE id = ?"


@dataclass
class Session:
    region: str
    db: Database
    token: str
    character_id: int | None = None  # set by authentication


session = ContextVar("session")


def gold_of(character_id):
    rows = session.get().db.read("SELECT gold FROM characters WHERE id = ?", character_id)
    return rows[0][0] if rows else None


def login(command):
    """A real game would check a credential here."""
    if gold_of(command.character_id) is None:
        return Reply(error="no such character")
    token = secrets.token_hex(16)
    session.get().db.write(
        ("INSERT INTO logins VALUES (?, ?)", token, command.character_id),
        ("UPDATE characters SET latest_login = ? WHERE id = ?", token, command.character_id),
    )
    return Reply(token=token)


@read_only
def show_profile(command):
    me = session.get()
    items = me.db.read("SELECT name FROM items WHERE character_id = ?", me.character_id)
    return Reply(gold=gold_of(me.character_id), items=[name for (name,) in items])


def buy(command):
    me = session.get()
    if command.item not in PRICES:
        return Reply(error="no such item")
    left = gold_of(me.character_id) - PRICES[command.item]
    if left < 0:
        return Reply(error="not enough gold")
    me.db.write(
        (SET_GOLD, left, me.character_id),
        ("INSERT INTO items VALUES (?, ?)", me.character_id, command.item),
    )
    return Reply(gold=left)


def claim_mail(command):
    me = session.get()
    letters = me.db.read("SELECT id, gold FROM mail WHERE character_id = ?", me.character_id)
    if not letters:
        return Reply(error="no mail")
    total = gold_of(me.character_id) + sum(gold for _, gold in letters)
    me.db.write(
        (SET_GOLD, total, me.character_id),
        *[("DELETE FROM mail WHERE id = ?", letter) for letter, _ in letters],
    )
    return Reply(gold=total)


@locking(also=lambda command: [(session.get().region, command.recipient_id)])
def gift(command):
    me = session.get()
    mine, theirs = gold_of(me.character_id), gold_of(command.recipient_id)
    if theirs is None or command.recipient_id == me.character_id:
        return Reply(error="no such recipient")
    if not 0 < command.gold <= mine:
        return Reply(error="not enough gold")
    me.db.write(
        (SET_GOLD, mine - command.gold, me.character_id),
        (SET_GOLD, theirs + command.gold, command.recipient_id),
    )
    return Reply(gold=mine - command.gold)


HANDLERS = {Login: login, ShowProfile: show_profile, Buy: buy, ClaimMail: claim_mail, Gift: gift}
