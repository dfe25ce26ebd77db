"""The store on a quorum. Every node is asked at once, and the first majority decides."""

import os
import random
from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from ..._runtime.errand import Errand
from ..._scope import Scope
from ..base import POLL, Busy, Inspection, OnBreaker, Request, StoreDown, waiting
from ..memory import memory_store
from ..redis.calls import Evict, Inspect
from ..redis.server import Server
from .courier import LAGS_AFTER, Ballot, Courier, Job
from .tally import Tally, Vote

T = TypeVar("T", bound=Tally)

QUARANTINE = 15.0  # not the lease, which may differ between the holder and the next to ask

_random = random.SystemRandom()  # forked workers and seeded programs must not retry in step


class _Sighting:
    """Until when this process's requests take their user to be held by another process."""

    until = 0.0

    def is_current(self) -> bool:
        return monotonic() < self.until


class _Turn(Request):
    """A request as it stands in this process's queue, where it takes the whole user."""

    __slots__ = ("_sleeper",)

    def __init__(self, request: Request) -> None:
        super().__init__(request.key, Scope(), request.label, request.lease, request.max_waiters)
        self._sleeper = request.token

    def wake(self) -> None:
        if request := waiting.get().get(self._sleeper):
            request.wake()


class _Parts:
    """A request's turn among this process's requests, and its present try's ballots."""

    __slots__ = ("ballots", "has_queued", "is_doubtful", "sighting", "turn")

    def __init__(self, request: Request, sighting: _Sighting) -> None:
        self.turn = _Turn(request)
        self.sighting = sighting
        self.ballots: list[Ballot] = []
        self.has_queued = False
        self.is_doubtful = False  # young servers granted it


class QuorumStore:
    """A user's requests queue inside the process, and only the first of them asks the nodes."""

    def __init__(
        self, address: str, nodes: Sequence[Server], quarantine: float | None, on_breaker: OnBreaker
    ) -> None:
        self._couriers = [Courier(node, on_breaker) for node in nodes]
        self._is_strict = quarantine is not None
        self._quarantine = quarantine or QUARANTINE
        self._turns = memory_store(f"\0{address}")
        self._sightings: WeakValueDictionary[str, _Sighting] = WeakValueDictionary()

    def acquire(self, request: Request, queue: bool) -> Busy | None:
        if request.parts is None:
            request.parts = _Parts(request, self._sightings.setdefault(request.key, _Sighting()))
        parts: _Parts = request.parts
        request.standing = True
        # A longer lease would outlast the quarantine of a server that forgot it.
        request.good_for = min(request.lease, self._quarantine)
        if busy := self._turns.acquire(parts.turn, queue=queue):
            parts.has_queued = True
            return busy._replace(held_elsewhere=parts.sighting.is_current())
        if parts.has_queued and queue:
            parts.has_queued = False
            return _try_later(parts)  # or other processes would never get a turn

        vote = self._put_to_vote(parts)
        has_majority = len(vote.answered) >= vote.majority
        if vote.is_held_elsewhere() and not vote.is_won():
            parts.sighting.until = monotonic() + self._quarantine
        elif has_majority:
            parts.sighting.until = 0.0
        if vote.is_won():
            parts.is_doubtful = not vote.is_certain
            return None
        self._give_back(parts)
        if vote.is_opposed and has_majority:
            return _try_later(parts)._replace(holders=vote.holders())
        self._turns.release([parts.turn])  # those behind it have policies of their own
        failure = self._in_quarantine() if has_majority else vote.failure()
        if isinstance(failure, StoreDown):
            failure.saw_holder = parts.sighting.is_current()
        raise failure

    def claim(self, request: Request) -> None:
        """It makes no offers."""

    def renew(self, leases: Sequence[tuple[Request, float]]) -> list[bool | None]:
        self._turns.renew([(request.parts.turn, seconds) for request, seconds in leases])
        errand = Errand()
        asked = [
            [
                courier.renew(ballot, seconds, errand.bell)
                for courier, ballot in self._pairs(request.parts)
            ]
            for request, seconds in leases
        ]
        hope_until = monotonic() + min(request.good_for for request, _ in leases) / 5
        return [self._verdict(errand, jobs, hope_until=hope_until) for jobs in asked]

    def release(self, requests: Sequence[Request]) -> list[bool | None]:
        errand = Errand()
        started = [request.parts for request in requests if request.parts]
        asked = {parts: self._withdraw(parts, errand) for parts in started}
        self._turns.release([parts.turn for parts in started])
        found: list[bool | None] = []
        for request in requests:
            jobs = asked.get(request.parts)
            # Among young servers, a single one that still has the key would block the next hold.
            gone = (
                not jobs or self._verdict(errand, jobs, hear_all=request.parts.is_doubtful) is False
            )
            found.append(not gone)  # never None: the couriers keep trying by themselves
            request.standing = False
        return found

    def inspect(self, key: str) -> Inspection:
        tally = self._ask_all(lambda: Inspect(key))
        seen = [holder for job in tally.answered for holder in job.answer.holders]
        votes, unheard = Counter(holder.id for holder in seen), tally.size - len(tally.answered)
        holders = {each.id: each for each in seen if votes[each.id] + unheard >= tally.majority}
        here = self._turns.inspect(key)
        trying = [each for each in here.holders if not any(h.startswith(each.id) for h in holders)]
        return Inspection(list(holders.values()), trying + here.waiters)

    def evict(self, key: str, holder_id: str) -> bool:
        tally = self._ask_all(lambda: Evict(key, holder_id))
        for turn in self._turns.inspect(key).holders:
            if holder_id.startswith(turn.id):
                self._turns.evict(key, turn.id)
        return tally.count(True) > 0

    def primaries(self) -> list[Server]:
        return [courier.server for courier in self._couriers]

    def twin(self) -> "_Borrowed":
        return _Borrowed(self)

    def close(self) -> None:
        for courier in self._couriers:
            courier.close()

    def _in_quarantine(self) -> StoreDown:
        return StoreDown(
            "too few of the quorum's servers can vote: one that has just started may have "
            f"forgotten a lock, and is in quarantine for {self._quarantine:g} s"
        )

    def _ask_all(self, make: Callable[[], Inspect | Evict]) -> Tally:
        errand = Errand()
        jobs = [courier.ask(make, errand.bell) for courier in self._couriers]
        tally = _wait_for(errand, lambda: Tally(self._couriers, jobs), Tally.is_complete)
        if len(tally.answered) < tally.majority:
            raise tally.failure()
        return tally

    def _put_to_vote(self, parts: _Parts) -> Vote:
        if not parts.ballots:
            # A token for each try, or a late copy of one's release would free the next one's grant.
            token = parts.turn.token + os.urandom(4).hex()
            parts.ballots = [Ballot(parts.turn, token) for _ in self._couriers]
        errand, young_since = Errand(), monotonic() - self._quarantine
        jobs = [courier.acquire(ballot, errand.bell) for courier, ballot in self._pairs(parts)]
        return _wait_for(
            errand,
            lambda: Vote(self._couriers, jobs, young_since, strict=self._is_strict),
            Vote.is_decided,
        )

    def _give_back(self, parts: _Parts) -> None:
        errand = Errand()
        granted = [ballot.standing for ballot in parts.ballots]
        jobs = self._withdraw(parts, errand)
        parts.ballots = []
        awaited = [each for each in zip(self._couriers, jobs, granted, strict=True) if each[2]]
        while False in [job.done or courier.lags() for courier, job, _ in awaited]:
            errand.nap(LAGS_AFTER / 4)

    def _withdraw(self, parts: _Parts, errand: Errand) -> list[Job]:
        return [courier.release(ballot, errand.bell) for courier, ballot in self._pairs(parts)]

    def _pairs(self, parts: _Parts) -> list[tuple[Courier, Ballot]]:
        return list(zip(self._couriers, parts.ballots, strict=False))

    def _verdict(
        self, errand: Errand, jobs: Sequence[Job], *, hear_all: bool = False, hope_until: float = 0
    ) -> bool | None:
        """What a majority says of a grant: True that it is there, False that it is not.

        Before `hope_until`, even a node that lags is waited for if it could tip the balance.
        """

        def is_decided(tally: Tally) -> bool:
            if max(tally.count(True), tally.count(False)) >= tally.majority and not hear_all:
                return True
            return tally.has_heard_all() if monotonic() < hope_until else tally.is_complete()

        tally = _wait_for(errand, lambda: Tally(self._couriers, jobs), is_decided)
        if tally.count(True) >= tally.majority:
            return True
        return False if tally.count(False) >= tally.majority else None


class _Borrowed:
    """The couriers have threads of their own, so the keeper can use the callers'."""

    def __init__(self, store: QuorumStore) -> None:
        self.acquire, self.renew, self.release = store.acquire, store.renew, store.release
        self.inspect, self.twin = store.inspect, store.twin
        self.claim, self.evict, self.primaries = store.claim, store.evict, store.primaries

    def close(self) -> None:
        """The lender closes them."""


def _wait_for(errand: Errand, count: Callable[[], T], is_decided: Callable[[T], bool]) -> T:
    while not is_decided(tally := count()):
        errand.nap(LAGS_AFTER / 4)
    return tally


def _try_later(parts: _Parts) -> Busy:
    return Busy(parts.sighting.is_current(), recheck=_random.uniform(0, POLL), will_wake=False)
