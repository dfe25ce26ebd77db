"""The demo's shop through SQLAlchemy, for the scenes that need checked commits."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from sqlalchemy import Engine, NullPool, create_engine, text

from .shop import SWORD_PRICE, Shop

if TYPE_CHECKING:  # the folder has this name in the source tree, and the other once it is installed
    from integrations.sqlalchemy import Database
else:
    from ..integrations.sqlalchemy import Database

__all__ = ["Database", "buy_sword", "engine_for"]

_READ = text("SELECT gold FROM players WHERE id = :id")
_WRITE = text("UPDATE players SET gold = :gold, swords = swords + 1 WHERE id = :id")


def engine_for(shop: Shop) -> Engine:
    return create_engine(f"sqlite:///{shop.database}", poolclass=NullPool)


def buy_sword(
    engine: Engine, player: int, after_read: Callable[[int], None] = lambda gold: None
) -> int | None:
    """Returns the gold that is left, or None if there was too little."""
    with engine.begin() as connection:
        gold: int = connection.execute(_READ, {"id": player}).scalar_one()
        after_read(gold)
        if gold < SWORD_PRICE:
            return None
        connection.execute(_WRITE, {"id": player, "gold": gold - SWORD_PRICE})
    return gold - SWORD_PRICE
