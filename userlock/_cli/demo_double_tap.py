"""A scene of the demo: the same double taps, without the lock and with it."""

import multiprocessing
import os
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._api.lock import UserLock
from .._stores import is_memory
from .shop import PLAYERS, STARTING_GOLD, SWORD_PRICE, Shop

WORKERS = 2  # each gets one of a player's two taps
TIMELINE_WIDTH = 36

_start_together: Any = None  # a barrier, which can reach a process only as it starts


class Tap(NamedTuple):
    player: int
    pid: int
    arrived: float
    entered: float
    left: float
    bought: bool


def run(url: str, prefix: str, folder: Path) -> bool:
    """Returns whether the books balance under the lock."""
    kind = "threads of one process" if is_memory(url) else "processes"
    print(f"\nScene 1: a double tap, served by {WORKERS} {kind}.")
    print(
        f"{len(PLAYERS)} players have {STARTING_GOLD} gold each, and a sword costs "
        f'{SWORD_PRICE}. Each taps "buy" twice at once.'
    )
    with _new_workers(threads=is_memory(url)) as workers:
        for title, lock_url in (("Without the lock", None), ("With the lock", url)):
            shop = Shop(folder / f"{title}.sqlite")
            shop.stock()
            jobs = [workers.submit(_serve, shop, lock_url, prefix) for _ in range(WORKERS)]
            _print_timeline(title, [tap for job in jobs for tap in job.result()])
            print(f"  {shop.books()}")
    return shop.books().balance


def _new_workers(*, threads: bool) -> Executor:
    spawn = multiprocessing.get_context("spawn")
    pool = ThreadPoolExecutor if threads else partial(ProcessPoolExecutor, mp_context=spawn)
    return pool(WORKERS, initializer=_set_barrier, initargs=(spawn.Barrier(WORKERS),))


def _set_barrier(barrier: Any) -> None:
    global _start_together
    _start_together = barrier


def _serve(shop: Shop, url: str | None, prefix: str) -> list[Tap]:
    """One worker's share: a tap from every player, all at once."""

    def handle(player: int) -> tuple[float, bool, float]:
        return time.monotonic(), shop.buy_sword(player), time.monotonic()

    def tap(player: int) -> Tap:
        arrived = time.monotonic()
        entered, bought, left = handler(player)
        return Tap(player, os.getpid(), arrived, entered, left, bought)

    with ExitStack() as stack:
        handler = handle
        if url is not None:
            locks = stack.enter_context(UserLock(url, region="KR", prefix=prefix, grace=0))
            handler = locks.guard(handle, user="player")
        threads = stack.enter_context(ThreadPoolExecutor(len(PLAYERS)))
        _start_together.wait(timeout=30)
        return list(threads.map(tap, PLAYERS))


def _print_timeline(title: str, taps: list[Tap]) -> None:
    start = min(tap.arrived for tap in taps)
    span = max(tap.left for tap in taps) - start

    def column(moment: float) -> int:
        return round((moment - start) / span * TIMELINE_WIDTH)

    print(f"\n{title}   (. waiting  # in the handler; {span * 1000:.0f} ms across)")
    for tap in sorted(taps, key=lambda tap: (tap.player, tap.entered)):
        waiting = " " * column(tap.arrived) + "." * (column(tap.entered) - column(tap.arrived))
        bar = waiting + "#" * max(1, column(tap.left) - column(tap.entered))
        result = "bought a sword" if tap.bought else "refused: no gold"
        print(f"  KR:{tap.player}  pid {tap.pid:<7} |{bar:<{TIMELINE_WIDTH + 1}}| {result}")
