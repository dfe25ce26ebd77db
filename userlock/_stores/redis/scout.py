"""Finds out, in the background, which server holds which keys."""

from collections import deque
from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Any, NamedTuple, Protocol

from redis import RedisError, exceptions
from redis.crc import key_slot

from ..._log import log
from ..._runtime.errand import Errand
from ..._runtime.worker import LINGER, Worker
from .faults import fault_from, is_outage
from .link import Link
from .server import Address, Server

WATCH_INTERVAL = 0.1
SHORTEST_PAUSE = 0.05
ASLEEP_AFTER = 1.0
MISSES_TO_STOP_WAITING = 3
BENCH_SECONDS = 3.0
EPOCH_MEMORY = 10.0  # no longer, since sentinels that are set up anew count from 0


class Chart(NamedTuple):
    """One seed's answer."""

    owners: list[Address | None]  # the primary of each slot; Sentinel has a single slot
    members: Sequence[Address] = ()  # further servers that can be asked
    epoch: int = 0
    is_doubtful: bool = False  # this seed may be the one that is cut off, so ask one more


class Deployment(Protocol):
    """Servers whose primaries change."""

    @property
    def seeds(self) -> Sequence[Server]: ...

    template: Server
    needs_watching: bool
    identity: str
    description: str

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
        self._seeds = deque(self._given)
        self._benched: dict[Server, float] = {}  # those that failed are asked last for a while
        self._links: dict[Server, Link] = {}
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
                afresh = self._is_asleep() or self.failure is not None
                self._is_wanted, self._is_looking = False, True
                self._ask_around(afresh=afresh)
            finally:
                self._round_ended, self._is_looking = monotonic(), False
                while self._waiting:
                    self._waiting.popleft().finish()
        return due

    def _ask_around(self, *, afresh: bool) -> None:
        is_watching = self.deployment.needs_watching
        # One sentinel may be cut off from the others, and not know. So they take turns, and
        # without an epoch to compare with, a majority is asked.
        wanted = len(self._seeds) // 2 + 1 if is_watching and afresh else 1
        suspect, self._suspect = self._suspect, None
        if is_watching or suspect is not None:
            self._seeds.rotate(-1)
        now = monotonic()
        seeds = sorted(
            self._seeds, key=lambda s: (self._benched.get(s, 0) > now, s.address == suspect)
        )
        failures: list[tuple[RedisError, Server]] = []
        answers = 0
        for seed in seeds:
            try:
                chart = self._ask(seed)
                self._accept(chart)
                answers += 1
                wanted += chart.is_doubtful
            except RedisError as error:
                failures.append((error, seed))
                self._benched[seed] = monotonic() + BENCH_SECONDS
            if answers >= wanted or monotonic() > now + self._timeout * 0.75:
                break
        if answers:
            self.failure, self._misses = None, 0
        else:
            # A refusal comes first, lest a wrong password pass for an outage.
            self.failure = min(failures, key=lambda each: is_outage(*each))
            self._misses += 1
            if self._misses == 1:
                log.warning("a failover would go unnoticed: %s", fault_from(*self.failure))

    def _ask(self, seed: Server) -> Chart:
        was_connected = seed in self._links
        if not was_connected and not self.deployment.needs_watching:
            self._hang_up()  # a cluster can have hundreds of nodes
        link = self._links[seed] = self._links.get(seed) or Link(seed)
        try:
            return self.deployment.ask(link.connected(), seed)
        except Exception as error:
            self._links.pop(seed).close()
            if was_connected and isinstance(error, exceptions.ConnectionError):
                return self._ask(seed)  # an idle connection may have broken
            if isinstance(error, RedisError):
                raise
            raise RedisError(f"its answer could not be used: {error!r}") from error

    def _accept(self, chart: Chart) -> None:
        if chart.epoch < self._chart.epoch and monotonic() < self._charted_at + EPOCH_MEMORY:
            return
        if None in chart.owners and len(self._chart.owners) == len(chart.owners):
            pairs = zip(chart.owners, self._chart.owners, strict=True)
            chart = chart._replace(owners=[new or old for new, old in pairs])
        self._chart, self._charted_at = chart, monotonic()
        self.primaries = frozenset(chart.owners)
        if chart.members:
            wanted = {*chart.members, *(seed.address for seed in self._given)}
            seeds = [seed for seed in self._seeds if seed.address in wanted]
            new = wanted - {seed.address for seed in seeds}
            self._seeds = deque([*seeds, *map(self._given[0].at, new)])
            self._benched = {s: until for s, until in self._benched.items() if s in seeds}

    def _hang_up(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
