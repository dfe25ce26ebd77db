"""A scene of the demo: a reply is lost and the request is retried, without once and with it."""

from pathlib import Path

from .._api.lock import UserLock
from .demo_sqlalchemy import Database, buy_sword, engine_for
from .shop import PLAYERS, SWORD_PRICE, Shop

PLAYER = PLAYERS[0]
GOLD = 3 * SWORD_PRICE  # with gold for only one sword, the retry could not buy another
REQUEST_ID = 7


def run(url: str, prefix: str, folder: Path) -> bool:
    """Returns whether, with once, one sword is sold and the retry gets the first answer."""
    print("\nScene 3: a reply is lost, and the retry comes after the lock was released.")
    print(
        f"KR:{PLAYER} has {GOLD} gold, and orders one sword. The lock and checked commits are on."
    )
    for title, once in (("Without once", None), ("With once", "request_id")):
        print(f"\n{title}")
        shop = Shop(folder / f"{title}.sqlite", starting_gold=GOLD)
        shop.stock()
        Database(engine_for(shop)).create_tables()
        first = _serve(url, prefix, shop, once)
        print(f'  request {REQUEST_ID}  is answered "{first}", but the reply is lost')
        retry = _serve(url, prefix, shop, once)
        print(f'  its retry  is answered "{retry}"')
        books = shop.books(ordered=1)
        print(f"  {books}")
    return books.balance and retry == first


def _serve(url: str, prefix: str, shop: Shop, once: str | None) -> str:
    """Each request gets a new `UserLock`, as a retry may reach another server."""
    engine = engine_for(shop)

    def buy(player: int, request_id: int) -> str:
        gold_left = buy_sword(engine, player)
        return "too little gold" if gold_left is None else f"bought, {gold_left} gold left"

    with UserLock(url, region="KR", prefix=prefix, grace=0, database=Database(engine)) as locks:
        return locks.guard(buy, user="player", once=once)(PLAYER, REQUEST_ID)
