"""The game's rules. They read, decide and write, and neither lock nor commit themselves."""

import secrets
from contextvars import ContextVar
from dataclasses import dataclass

from game_pb2 import Buy, ClaimMail, Gift, Login, Reply, ShowProfile
from models import Character, Item, Token
from sqlalchemy import orm

from userlock import locking, read_only

PRICES = {"sword": 100, "potion": 10}


@dataclass
class Session:
    region: str
    db: orm.Session
    token: str
    serial: int
    character_id: int | None = None  # set by authentication

    @property
    def character(self):
        return self.db.get(Character, self.character_id)


session = ContextVar("session")


def packet_key(command):
    """Serials start again with each login, so the token is part of the key. 0 means unset."""
    me = session.get()
    return f"{me.token}/{me.serial}" if me.serial else None


def login(command):
    """A real game would check a credential here."""
    db = session.get().db
    character = db.get(Character, command.character_id)
    if character is None:
        return Reply(error="no such character")
    character.latest_token = secrets.token_hex(16)
    db.add(Token(value=character.latest_token, character_id=character.id))
    return Reply(token=character.latest_token)


@read_only
def show_profile(command):
    me = session.get().character
    return Reply(gold=me.gold, items=[item.name for item in me.items])


@locking(once=packet_key)
def buy(command):
    me = session.get().character
    if command.item not in PRICES:
        return Reply(error="no such item")
    if me.gold < PRICES[command.item]:
        return Reply(error="not enough gold")
    me.gold -= PRICES[command.item]
    me.items.append(Item(name=command.item))
    return Reply(gold=me.gold)


@locking(once=packet_key)
def claim_mail(command):
    me = session.get().character
    if not me.mail:
        return Reply(error="no mail")
    me.gold += sum(letter.gold for letter in me.mail)
    me.mail.clear()
    return Reply(gold=me.gold)


@locking(once=packet_key, also=lambda command: [(session.get().region, command.recipient_id)])
def gift(command):
    me = session.get().character
    recipient = session.get().db.get(Character, command.recipient_id)
    if recipient is None or recipient is me:
        return Reply(error="no such recipient")
    if not 0 < command.gold <= me.gold:
        return Reply(error="not enough gold")
    me.gold -= command.gold
    recipient.gold += command.gold
    return Reply(gold=me.gold)


HANDLERS = {Login: login, ShowProfile: show_profile, Buy: buy, ClaimMail: claim_mail, Gift: gift}
