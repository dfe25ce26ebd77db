"""Finds out, in the background, which server holds which keys."""

import logging
from collections import deque
from collections.abc import Hashable, Sequence
from math import inf
from time import monotonic
from typing import Any, NamedTuple, Protocol

from redis import RedisError, exceptions
from redis.crc import key_slot

from ..._runtime.errand import Errand
from ..._runtime.worker import LINGER, Worker
from .faults import fault_from, is_outage
from .link import Link
from .server import Address, Server

log = logging.getLogger("userlock")

WATCH_INTERVAL = 0.1
SHORTEST_PAUSE = 0.05
ASLEEP_AFTER = 1.0
MISSES_TO_STOP_WAITING = 3
EPOCH_MEMORY = 5.0  # no longer, since sentinels that are set up anew count from 0


class Chart(NamedTuple):
    """One seed's answer."""

    owners: list[Address | None]  # the primary of each slot; Sentinel has a single slot
    members: Sequence[Address] = ()  # further servers that can be asked
    epoch: int = 0
    is_doubtful: bool = False  # this seed may be the one that is cut off


class Deployment(Protocol):
    """Servers whose primaries change."""

    @property
    def seeds(self) -> Sequence[Server]: ...

    template: Server
    needs_watching: bool
    description: str

    @property
    def identity(self) -> Hashable: ...

    def ask(self, connection: Any, seed: Server) -> Chart: ...

    def locate(self, host: str, port: int, told_by: Server) -> Address:
        """Where we can reach a server that another one has named."""


class Scout:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.primaries: frozenset[Address | None] = frozenset()
        self.failure: tuple[RedisError, Server] | None = None  # of the last round
        self._timeout = deployment.template.timeout
        # Half the timeout each, so that a frozen seed leaves time to ask the next.
        self._given = [seed.at(seed.address, self._timeout / 2) for seed in deployment.seeds]
        self._seeds = deque(self._given)  # the first is asked first
        self._link: Link | None = None
        self._chart = Chart([None])
        self._charted_at = self._round_ended = self._watch_until = -inf
        self._suspect: Address | None = None
        self._is_wanted = self._is_looking = self._closed = False
        self._misses = 0
        self._waiting: deque[Errand] = deque()
        self._worker = Worker(self._step, on_thread_end=self._hang_up, on_process_exit=self.close)

    def owner_of(self, key: str) -> Address | None:
        owners = self._chart.owners
        return owners[key_slot(key.encode(), len(owners))]

    def keep_watch(self) -> bool:
        """Called before each use. After a quiet spell it waits for news, and says so."""
        if self.deployment.needs_watching:
            self._watch_until = monotonic() + LINGER
            if self._is_asleep():
                self.look()
                return True
        return False

    def note_move(self, key: str, owner: Address) -> None:
        owners = self._chart.owners
        owners[key_slot(key.encode(), len(owners))] = owner
        self.primaries |= {owner}
        self._ask_soon()

    def look(self, suspect: Address | None = None, *, in_a_hurry: bool = False) -> None:
        """Have the seeds asked again. Waits for that, unless they were just asked in vain."""
        self._suspect = suspect
        if (in_a_hurry or self._misses >= MISSES_TO_STOP_WAITING) and not self._is_asleep():
            self._ask_soon()
            return
        errand = Errand()
        self._waiting.append(errand)
        self._ask_soon()
        while not errand.is_done:
            errand.nap()

    def close(self) -> None:
        self._closed = True
        self._worker.stop(patience=3 * self._timeout)

    def _is_asleep(self) -> bool:
        return not self._is_looking and monotonic() > self._round_ended + ASLEEP_AFTER

    def _ask_soon(self) -> None:
        self._is_wanted = True
        self._worker.wake()

    def _step(self) -> float | None:
        if self._is_wanted or self._waiting:
            due = self._round_ended + SHORTEST_PAUSE
        elif monotonic() < self._watch_until and not self._closed:
            due = self._round_ended + WATCH_INTERVAL
        else:
            return None
        if monotonic() >= due:
            try:
                self._is_wanted, self._is_looking = False, True
                self._ask_around()
            finally:
                self._round_ended, self._is_looking = monotonic(), False
                while self._waiting:
                    self._waiting.popleft().finish()
        return due

    def _ask_around(self) -> None:
        suspect, self._suspect = self._suspect, None
        if suspect is not None:  # the seed that we have relied on may be behind the times
            self._seeds.rotate(-1)
            self._seeds = deque(sorted(self._seeds, key=lambda seed: seed.address == suspect))
        failures: list[tuple[RedisError, Server]] = []
        deadline = monotonic() + self._timeout * 1.25
        while len(failures) < len(self._seeds) and monotonic() < deadline:
            seed = self._seeds[0]
            try:
                self._accept(self._ask(seed))
                return
            except RedisError as error:
                failures.append((error, seed))
                self._seeds.rotate(-1)
        # A refusal comes first, lest a wrong password pass for an outage.
        self.failure = min(failures, key=lambda each: is_outage(*each))
        self._misses += 1
        if self._misses == 1:
            log.warning("a failover would go unnoticed: %s", fault_from(*self.failure))

    def _ask(self, seed: Server) -> Chart:
        was_connected = self._link is not None and self._link.server is seed
        if not was_connected:
            self._hang_up()
        self._link = self._link or Link(seed)
        try:
            return self.deployment.ask(self._link.connected(), seed)
        except BaseException as error:
            self._hang_up()
            if was_connected and isinstance(error, exceptions.ConnectionError):
                return self._ask(seed)  # an idle connection may have broken
            raise

    def _accept(self, chart: Chart) -> None:
        self.failure, self._misses = None, 0
        is_old = chart.epoch < self._chart.epoch and monotonic() < self._charted_at + EPOCH_MEMORY
        if is_old or chart.is_doubtful:
            self._seeds.rotate(-1)
        if is_old:
            return
        self._chart, self._charted_at = chart, monotonic()
        self.primaries = frozenset(chart.owners)
        if chart.members:
            wanted = {*chart.members, *(seed.address for seed in self._given)}
            seeds = [seed for seed in self._seeds if seed.address in wanted]
            new = wanted - {seed.address for seed in seeds}
            self._seeds = deque([*seeds, *map(self._given[0].at, new)])

    def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()
