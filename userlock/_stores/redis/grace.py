"""Tells a new primary from the last, and starts or finds its grace.

A primary is named by its `run_id`, which changes with a restart, and its `master_replid2`, which
changes with a promotion. INFO does not say when a promotion was. So the first process to reach a
primary that may be new leaves a marker there, from which every process reads the same grace.
"""

import re
from collections import defaultdict
from itertools import count
from typing import Any

from redis import RedisError, exceptions
from redis.crc import key_slot

from ..._runtime.clock import now
from ..base import Grace, margin
from . import lua
from .format import marker_key, milliseconds
from .transport.faults import is_outage
from .transport.greeting import UNGREETED, Primary, Question
from .transport.server import Address, Server
from .transport.wire import command

YOUNG_FOR = 60  # seconds of uptime
MARKER_MS = 365 * 24 * 3600 * 1000  # a promoted primary whose marker is gone starts another grace


class Greeter:
    """For all of one process's connections to one address. Any thread may greet."""

    def __init__(self, server: Server, prefix: str, grace: float, *, is_sharded: bool) -> None:
        self.server, self.prefix, self.grace, self.is_sharded = server, prefix, grace, is_sharded
        self.last: tuple[Primary, str] = Primary(), ""  # with its master_replid

    def __call__(self) -> Question:
        return Question(command("INFO", "replication"), _Greeting(self).read_replication)


class _Greeting:
    """Each `read_` method takes a reply, and gives the next question or the result."""

    def __init__(self, greeter: Greeter) -> None:
        self._greeter = greeter
        self._asked_at = now()
        self._about: dict[str, str] = {}
        self._name = self._marker = ""
        self._may_be_new = False
        self._shards: list[set[int]] = []  # the slots of each node that this node may be

    def read_replication(self, reply: Any) -> Question | Primary:
        if not isinstance(reply, bytes):
            return self._without_info(reply)
        self._about = fields_of(reply)
        if self._about.get("role") in ("slave", "replica"):
            return Primary(error=exceptions.TryAgainError("the server was a replica just now"))
        # master_replid changes with every restart and promotion, though not only then.
        last, last_replid = self._greeter.last
        if last_replid == self._about.get("master_replid"):
            return self._remember(last)
        return Question(command("INFO", "server"), self.read_server)

    def read_server(self, reply: Any) -> Question | Primary:
        if not isinstance(reply, bytes):
            return self._without_info(reply)
        about, (last, _) = fields_of(reply), self._greeter.last
        if not (run_id := about.get("run_id")):
            return UNGREETED
        former_replid = self._about.get("master_replid2", "").strip("0")
        # A server can be promoted twice in the place of the same primary, but at another offset.
        offset = f"/{self._about.get('second_repl_offset')}" if former_replid else ""
        self._name = f"{run_id}/{former_replid}{offset}"
        if self._name == last.name:
            return self._remember(last)
        is_young = int(about.get("uptime_in_seconds", 0)) < YOUNG_FOR
        has_replaced = not last.name.startswith(run_id) and now() < last.seen_at + YOUNG_FOR
        self._may_be_new = is_young or has_replaced or bool(former_replid)
        if self._greeter.is_sharded:
            return Question(command("CLUSTER", "SLOTS"), self.read_slots)
        return self._ask_for_marker(marker_key(self._greeter.prefix, 0))

    def read_slots(self, reply: Any) -> Question | Primary:
        if isinstance(reply, RedisError):
            return Primary(error=reply)
        slots: dict[Address, set[int]] = defaultdict(set)
        for first, last, (host, port, *_), *_ in reply:
            slots[(host or b"").decode(), port].update(range(first, last + 1))
        # A node may know itself by another address than we do, so the others are tried in turn.
        host, port = self._greeter.server.address
        likeliest_first = sorted(slots, key=lambda each: (each[1] != port, each[0] != host))
        self._shards = [slots[each] for each in likeliest_first]
        return self._ask_next_shard()

    def read_marker(self, reply: Any) -> Question | Primary:
        if isinstance(reply, exceptions.AskError) and self._shards:
            if isinstance(reply, exceptions.MovedError):
                self._shards[0].clear()
            self._shards[0].discard(key_slot(self._marker.encode()))
            return self._ask_next_shard()
        if isinstance(reply, exceptions.NoPermissionError):
            cure = f"the grace needs the key {self._marker}, so allow that, or set grace=0"
            return Primary(error=exceptions.NoPermissionError(f"{reply}; {cure}"))
        if isinstance(reply, RedisError):
            return Primary(error=reply)
        primary = Primary(self._name)
        if reply:
            began_us, ends_us, server_us = reply
            left = (ends_us - server_us) / 1e6
            began_at = now() - (server_us - began_us) / 1e6
            primary.grace = Grace(began_at, now() + left + margin(left)) if left > 0 else None
            primary.grace_by_server = f"{began_us} {ends_us}"
        return self._remember(primary)

    def _ask_next_shard(self) -> Question | Primary:
        """Every process takes the first marker whose slot the node has, and so finds the same."""
        self._shards = [slots for slots in self._shards if slots]
        for number in count() if self._shards else ():
            marker = marker_key(self._greeter.prefix, number)
            if key_slot(marker.encode()) in self._shards[0]:
                return self._ask_for_marker(marker)
        return Primary(error=exceptions.TryAgainError("the node served no slot just now"))

    def _ask_for_marker(self, marker: str) -> Question:
        self._marker = marker
        length = milliseconds(self._greeter.grace) if self._may_be_new else 0
        words = ("EVAL", lua.START_GRACE.source, 1, marker, self._name, length, MARKER_MS)
        return Question(command(*words), self.read_marker)

    def _remember(self, primary: Primary) -> Primary:
        primary.seen_at = max(primary.seen_at, self._asked_at)
        self._greeter.last = primary, self._about.get("master_replid", "")
        return primary

    def _without_info(self, reply: Any) -> Primary:
        return Primary(error=reply) if is_outage(reply, self._greeter.server) else UNGREETED


def fields_of(info: bytes) -> dict[str, str]:
    return dict(re.findall(r"^(\w+):(.*)\r$", info.decode(errors="replace"), re.MULTILINE))


def grace_left(primary: Primary) -> float:
    return max(primary.grace.ends_at - now(), 0) if primary.grace else 0


def grace_argument(primary: Primary) -> str:
    """The last argument of a script that includes in_grace.lua."""
    if primary.error is not None:
        return "unknown"
    return primary.grace_by_server if grace_left(primary) else ""
