"""A scene of the demo: a holder is paused past its lease, without checked commits and with them."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Unpack

from .._api.lock import UserLock
from .._errors import LockLost
from .._options import HoldOptions
from .._stores import is_memory
from .demo_sqlalchemy import Database, buy_sword, engine_for
from .shop import PLAYERS, STARTING_GOLD, Shop

PLAYER = PLAYERS[0]
LEASE_SECONDS = 0.5
PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class Server:
    """All that a process needs to serve a purchase."""

    url: str
    prefix: str
    shop: Shop
    checked: bool

    def buy_sword(self, after_read: Callable[[int], None], **options: Unpack[HoldOptions]) -> str:
        """Returns the outcome, in words."""
        engine = engine_for(self.shop)
        database = Database(engine) if self.checked else None
        with UserLock(
            self.url, region="KR", prefix=self.prefix, grace=0, database=database
        ) as locks:
            try:
                with locks.hold(PLAYER, **options):
                    gold_left = buy_sword(engine, PLAYER, after_read)
            except LockLost:
                return "is refused at its commit, with LockLost, and rolled back"
        return "has too little gold" if gold_left is None else "buys a sword"


def run(url: str, prefix: str, folder: Path) -> bool:
    """Returns whether the books balance with checked commits."""
    print("\nScene 2: a holder is paused for longer than its lock lasts.")
    print(
        f"KR:{PLAYER} has {STARTING_GOLD} gold. Requests A and B each buy a sword under the lock."
    )
    for title, checked in (("Without checked commits", False), ("With checked commits", True)):
        print(f"\n{title}")
        server = Server(url, prefix, Shop(folder / f"{title}.sqlite"), checked)
        server.shop.stock()
        if checked:
            Database(engine_for(server.shop)).create_tables()
        _play(server)
        print(f"  {server.shop.books()}")
    return server.shop.books().balance


def _play(server: Server) -> None:
    def print_read(gold: int) -> None:
        print(f"  B  gets the lock once A has lost it, and reads {gold} gold")

    start = _holder_thread if is_memory(server.url) else _holder_process
    pipe, holders_end = multiprocessing.Pipe()
    with start(server, holders_end) as pid, pipe:
        print(f"  A  gets the lock, and reads {_receive(pipe)} gold")
        if pid is None:
            print(f"  A  stalls past its max_hold of {LEASE_SECONDS} s")
        else:
            os.kill(pid, signal.SIGSTOP)
            print(f"  A  is stopped with SIGSTOP, so nothing renews its lease of {LEASE_SECONDS} s")
        print(f"  B  {server.buy_sword(print_read, wait=PATIENCE_SECONDS)}")
        if pid is not None:
            os.kill(pid, signal.SIGCONT)
        pipe.send("resume")
        print(f"  A  resumes, and {_receive(pipe)}")


@contextmanager
def _holder_thread(server: Server, pipe: Connection) -> Iterator[int | None]:
    """A thread can't be stopped, and its lease is renewed, so it loses the lock to max_hold."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_hold, server, pipe, max_hold=LEASE_SECONDS, wait=0)
        yield None


@contextmanager
def _holder_process(server: Server, pipe: Connection) -> Iterator[int | None]:
    """Gives its pid."""
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=_hold_in_child, args=(server, pipe))
    with pipe:
        process.start()
    try:
        yield process.pid
    finally:
        process.kill()  # after an error it may still be stopped, and would never exit
        process.join()


def _hold_in_child(server: Server, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent ends this process
    logging.getLogger("userlock").setLevel(logging.CRITICAL)  # the parent reports the lost lease
    _hold(server, pipe, lease=LEASE_SECONDS)


def _hold(server: Server, pipe: Connection, **options: Unpack[HoldOptions]) -> None:
    """Request A. It sends the gold that it read, waits for a reply, and sends its outcome."""

    def wait_for_reply(gold: int) -> None:
        pipe.send(gold)
        pipe.recv()

    with pipe:
        try:
            pipe.send(server.buy_sword(wait_for_reply, **options))
        except Exception as error:
            pipe.send(OSError(f"request A failed: {error}"))


def _receive(pipe: Connection) -> object:
    try:
        if not pipe.poll(PATIENCE_SECONDS):
            raise TimeoutError("request A did not answer")
        message = pipe.recv()
    except EOFError:
        raise OSError("request A ended without an answer") from None
    if isinstance(message, OSError):
        raise message
    return message
