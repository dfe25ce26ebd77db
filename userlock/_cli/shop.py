"""The demo's shop: a read-modify-write that knows nothing of locks."""

import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

PLAYERS = (1024, 1025, 1026)
STARTING_GOLD = 100
SWORD_PRICE = 100
PAYMENT_SECONDS = 0.2


class Books(NamedTuple):
    spent: int
    swords: int
    ordered: int | None = None  # how many swords the players meant to buy, if that is known

    @property
    def balance(self) -> bool:
        return self.spent == self.swords * SWORD_PRICE and self.ordered in (None, self.swords)

    def __str__(self) -> str:
        if self.balance:
            verdict = "the books balance"
        elif unpaid := self.swords - self.spent // SWORD_PRICE:
            verdict = f"DOUBLE SPEND, {unpaid} not paid for"
        else:
            verdict = f"WRONG CHARGE, {self.ordered} ordered"
        return f"gold spent: {self.spent}, items granted: {self.swords} -> {verdict}"


@dataclass(frozen=True)
class Shop:
    database: Path
    starting_gold: int = STARTING_GOLD

    def stock(self) -> None:
        self._run("CREATE TABLE players (id PRIMARY KEY, gold, swords)")
        for player in PLAYERS:
            self._run("INSERT INTO players VALUES (?, ?, 0)", player, self.starting_gold)

    def buy_sword(self, player: int) -> bool:
        (gold,) = self._run("SELECT gold FROM players WHERE id = ?", player)
        if gold < SWORD_PRICE:
            return False
        time.sleep(PAYMENT_SECONDS)
        self._run(
            "UPDATE players SET gold = ?, swords = swords + 1 WHERE id = ?",
            gold - SWORD_PRICE,
            player,
        )
        return True

    def books(self, ordered: int | None = None) -> Books:
        totals = "SELECT sum(? - gold), sum(swords) FROM players"
        spent, swords = self._run(totals, self.starting_gold)
        return Books(spent, swords, ordered)

    def _run(self, statement: str, *values: int) -> Any:
        with closing(sqlite3.connect(self.database, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = OFF")
            return database.execute(statement, values).fetchone()
