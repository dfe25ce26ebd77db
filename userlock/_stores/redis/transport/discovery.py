"""Finds out, in the background, which server holds which keys."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from math import inf
from typing import Any, NamedTuple, Protocol

from redis import RedisError
from redis.crc import key_slot

from ...._log import log
from ...._runtime import native
from ...._runtime.clock import now
from ...._runtime.completion import Completion
from ...._runtime.worker import LINGER, Worker
from .connection import Connection
from .faults import fault_from, is_outage
from .server import Address, Server

WATCH_INTERVAL = 0.1
SHORTEST_PAUSE = 0.05
STALE_AFTER = 1.0
MISSES_TO_STOP_WAITING = 3
ASK_LAST_FOR = 3.0
MOST_AT_ONCE = 16
EPOCH_MEMORY = 10.0  # an older epoch is ignored only so long: sentinels set up anew count from 0


class SlotMap(NamedTuple):
    """One seed's answer."""

    owners: list[Address | None]  # the primary of each slot; Sentinel has a single slot
    members: Sequence[Address] = ()  # further servers that can be asked
    epoch: int = 0
    is_doubtful: bool = False  # this seed may be the one that is cut off, so ask another


class Deployment(Protocol):
    """Servers whose primaries change."""

    @property
    def seeds(self) -> Sequence[Server]: ...

    template: Server
    needs_watching: bool
    identity: str
    description: str

    def ask(self, connection: Any, seed: Server) -> SlotMap: ...

    def locate(self, host: str, port: int, told_by: Server) -> Address:
        """Where we can reach a server that another one has named."""


class Discovery:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.primaries: frozenset[Address | None] = frozenset()
        self.failure: tuple[RedisError, Server] | None = None  # of the last round
        self._timeout = deployment.template.timeout
        # Half the timeout each, so that a frozen seed leaves time to ask the next.
        self._given = [seed.at(seed.address, self._timeout / 2) for seed in deployment.seeds]
        self._seeds = deque(self._given)
        self._ask_last_until: dict[Server, float] = {}  # the seeds that have failed lately
        self._connections: dict[Server, Connection] = {}
        self._slot_map = SlotMap([None])
        self._mapped_at = self._round_ended = self._watch_until = -inf
        self._suspect: Address | None = None
        self._is_wanted = self._is_asking = self._closed = False
        self._misses = 0
        self._waiting: deque[Completion] = deque()
        self._worker = Worker(
            self._step, on_thread_end=self._disconnect, on_process_exit=self.close
        )

    def owner_of(self, key: str) -> Address | None:
        owners = self._slot_map.owners
        return owners[key_slot(key.encode(), len(owners))]

    def watch(self) -> bool:
        """Called before each use. If the map is stale, it waits for a new one and returns True."""
        if self.deployment.needs_watching:
            self._watch_until = now() + LINGER
            if self._is_stale():
                self.refresh()
                return True
        return False

    def note_move(self, key: str, owner: Address) -> None:
        owners = self._slot_map.owners
        owners[key_slot(key.encode(), len(owners))] = owner
        self.primaries |= {owner}
        self._ask_soon()

    def doubt(self, suspect: Address) -> None:
        """Have the seeds asked again, without waiting for that."""
        self._suspect = suspect
        self._ask_soon()

    def refresh(self, suspect: Address | None = None, *, wait: bool = True) -> None:
        """Have the seeds asked again. Waits for that, unless they were just asked in vain."""
        self._suspect = suspect
        if (not wait or self._misses >= MISSES_TO_STOP_WAITING) and not self._is_stale():
            self._ask_soon()
            return
        completion = Completion()
        self._waiting.append(completion)
        self._ask_soon()
        while not completion.is_done:
            completion.sleep()

    def close(self) -> None:
        self._closed = True
        self._worker.stop(patience=3 * self._timeout)

    def _is_stale(self) -> bool:
        return not self._is_asking and now() > self._round_ended + STALE_AFTER

    def _ask_soon(self) -> None:
        self._is_wanted = True
        self._worker.wake()

    def _step(self) -> float | None:
        if self._is_wanted or self._waiting:
            due = self._round_ended + SHORTEST_PAUSE
        elif now() < self._watch_until and not self._closed:
            due = self._round_ended + WATCH_INTERVAL
        else:
            return None
        if now() >= due:
            try:
                afresh = self._is_stale() or self.failure is not None
                self._is_wanted, self._is_asking = False, True
                self._ask_seeds(afresh=afresh)
            finally:
                self._round_ended, self._is_asking = now(), False
                while self._waiting:
                    self._waiting.popleft().finish()
        return due

    def _ask_seeds(self, *, afresh: bool) -> None:
        is_watching = self.deployment.needs_watching
        # One sentinel may be cut off from the others, and not know. So they are asked in
        # rotation, and without an epoch to compare with, a majority is asked.
        wanted = len(self._seeds) // 2 + 1 if is_watching and afresh else 1
        suspect, self._suspect = self._suspect, None
        if is_watching or suspect is not None:
            self._seeds.rotate(-1)
        started = now()
        seeds = sorted(
            self._seeds,
            key=lambda s: (self._ask_last_until.get(s, 0) > started, s.address == suspect),
        )
        failures: list[tuple[RedisError, Server]] = []
        answers = 0
        for seed, answer in self._answers_of(seeds):
            if isinstance(answer, SlotMap):
                self._accept(answer)
                answers += 1
                wanted += answer.is_doubtful
            else:
                failures.append((answer, seed))
                self._ask_last_until[seed] = now() + ASK_LAST_FOR
            if answers >= wanted:
                break
        if answers:
            self.failure, self._misses = None, 0
        else:
            # A refusal comes first, lest a wrong password pass for an outage.
            self.failure = min(failures, key=lambda each: is_outage(*each))
            self._misses += 1
            if self._misses == 1:
                log.warning("a failover would go unnoticed: %s", fault_from(*self.failure))

    def _answers_of(self, seeds: list[Server]) -> Iterator[tuple[Server, SlotMap | RedisError]]:
        """One at a time, until one is silent. More may be, so the rest are then asked at once."""
        slow_after = now() + self._timeout * 0.4
        while seeds and now() < slow_after:
            seed, *seeds = seeds
            was_connected = seed in self._connections
            answer = self._ask(seed)
            if was_connected and is_outage(answer, seed):
                seeds.insert(0, seed)  # its idle connection may have broken, or been dropped
            else:
                yield seed, answer
        answers: dict[Server, SlotMap | RedisError] = {}
        seeds, completion = seeds[:MOST_AT_ONCE], Completion()

        def ask(seed: Server) -> None:
            try:
                with closing(Connection(seed)) as connection:
                    answers[seed] = self._ask_on(connection)
            finally:
                answers.setdefault(seed, RedisError("it could not be asked"))
                completion.parker.unpark()
                native.tidy_up_thread()

        for seed in seeds:
            native.start_thread(partial(ask, seed))
        while len(answers) < len(seeds):
            completion.sleep()
        # The failures come first, so that they are all remembered for the next round.
        yield from sorted(answers.items(), key=lambda each: isinstance(each[1], SlotMap))

    def _ask(self, seed: Server) -> SlotMap | RedisError:
        if seed not in self._connections and not self.deployment.needs_watching:
            self._disconnect()  # a cluster can have hundreds of nodes
        connection = self._connections[seed] = self._connections.get(seed) or Connection(seed)
        if isinstance(answer := self._ask_on(connection), RedisError):
            self._connections.pop(seed).close()
        return answer

    def _ask_on(self, connection: Connection) -> SlotMap | RedisError:
        try:
            return self.deployment.ask(connection.connected(), connection.server)
        except RedisError as error:
            return error
        except Exception as error:
            return RedisError(f"its answer could not be used: {error!r}")

    def _accept(self, slot_map: SlotMap) -> None:
        if slot_map.epoch < self._slot_map.epoch and now() < self._mapped_at + EPOCH_MEMORY:
            return
        if None in slot_map.owners and len(self._slot_map.owners) == len(slot_map.owners):
            pairs = zip(slot_map.owners, self._slot_map.owners, strict=True)
            slot_map = slot_map._replace(owners=[new or old for new, old in pairs])
        self._slot_map, self._mapped_at = slot_map, now()
        self.primaries = frozenset(slot_map.owners)
        if slot_map.members:
            wanted = {*slot_map.members, *(seed.address for seed in self._given)}
            seeds = [seed for seed in self._seeds if seed.address in wanted]
            new = wanted - {seed.address for seed in seeds}
            self._seeds = deque([*seeds, *map(self._given[0].at, new)])
            self._ask_last_until = {
                s: until for s, until in self._ask_last_until.items() if s in seeds
            }

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
