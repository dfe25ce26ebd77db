"""The store on a quorum. Every voter is asked at once, and the first majority decides."""

import os
import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import TypeVar
from weakref import WeakValueDictionary

from ..._contender import Contender, Inspection
from ..._runtime.clock import now
from ..._runtime.completion import Completion
from ..._scope import WHOLE_USER
from .. import base
from ..base import Answer, Busy, Failed, Grace, Granted, Offer, OnBreaker, Release, Renewal, Request
from ..memory import memory_store
from ..redis.calls import EvictCall, InspectCall
from ..redis.transport.server import Server
from .tally import Tally, Vote
from .voter import LAGS_AFTER, Ballot, Job, Voter

T = TypeVar("T", bound=Tally)

_random = random.SystemRandom()  # forked workers and seeded programs must not retry in step


class _HeldElsewhere:
    """Until when this process's requests take one user to be held by another process."""

    until = 0.0
    holders: Sequence[Contender] = ()

    def __bool__(self) -> bool:
        return now() < self.until


class _Candidate:
    """What the store keeps of one request, from its first acquire to its release."""

    __slots__ = ("ballots", "held_elsewhere", "local_answer", "request")

    def __init__(self, request: Request, held_elsewhere: _HeldElsewhere) -> None:
        self.request = request._replace(scope=WHOLE_USER)
        self.held_elsewhere = held_elsewhere
        self.local_answer: Granted | Busy | None = None  # the last, from this process's queue
        self.ballots: list[Ballot] = []  # of the present try, one for each voter


class QuorumStore:
    """A user's requests queue inside the process, and only the first of them asks the voters."""

    def __init__(
        self, address: str, nodes: Sequence[Server], quarantine: float, on_breaker: OnBreaker
    ) -> None:
        self._voters = [Voter(node, on_breaker) for node in nodes]
        self._quarantine = quarantine
        # A longer grant would outlast the quarantine of a server that forgot it.
        self.longest_grant = quarantine or inf
        self._grace: Grace | None = None  # the quarantine that the last vote met
        self._local_queue = memory_store(f"\0{address}")
        self._candidates: dict[str, _Candidate] = {}  # by token
        self._held_elsewhere: WeakValueDictionary[str, _HeldElsewhere] = WeakValueDictionary()

    def acquire(self, request: Request, queue: bool, previous: Granted | Busy | None) -> Answer:
        # Every answer asks for a release, as only that removes the candidate.
        if (candidate := self._candidates.get(request.token)) is None:
            shared = self._held_elsewhere.setdefault(request.key, _HeldElsewhere())
            candidate = self._candidates[request.token] = _Candidate(request, shared)
        held_elsewhere, before = candidate.held_elsewhere, candidate.local_answer
        grace = self._grace if self._grace and now() < self._grace.ends_at else None
        stays = request.waits_for_grace if grace else queue
        local = candidate.local_answer = self._local_queue.acquire(candidate.request, stays, before)
        if isinstance(local, Busy):
            # The request ahead in this process may only be trying.
            holders = held_elsewhere.holders if held_elsewhere else local.holders
            local = local._replace(is_queued=True, holders=holders)
            is_held = bool(held_elsewhere or grace)
            return local._replace(held_elsewhere=is_held, grace=grace)
        if isinstance(before, Busy) and queue:
            # Were it to follow its predecessor at once, no other process would ever find a gap.
            return _try_later(candidate)

        vote = self._put_to_vote(candidate)
        self._grace = vote.grace
        has_majority = len(vote.answered) >= vote.majority
        if vote.is_held_elsewhere() and not vote.is_won():
            held_elsewhere.until = now() + max(request.lease, self._quarantine)
            held_elsewhere.holders = vote.holders()
        elif has_majority:
            held_elsewhere.until = 0.0
        if vote.is_won():
            return Granted(fence=0, seconds=min(request.lease, self.longest_grant))
        self._give_back(candidate)
        if vote.grace is not None:
            return _wait_out(vote.grace, request, vote.holders())
        if has_majority:
            return _try_later(candidate, vote.holders())
        # Those behind it in this process have policies of their own to ask.
        self._local_queue.release([Release(request)])
        return Failed(vote.failure(), in_doubt=True, held_elsewhere=bool(held_elsewhere))

    def claim(self, request: Request, queued: Busy, offer: Offer) -> None:
        """Its wake-ups carry no offer."""

    def renew(self, renewals: Sequence[Renewal]) -> list[bool | None]:
        completion, asked = Completion(), []
        for request, _, seconds, _ in renewals:
            candidate = self._candidates.get(request.token)  # None if its release has overtaken
            if candidate and isinstance(local := candidate.local_answer, Granted):
                self._local_queue.renew([Renewal(request, local.fence, seconds)])
            pairs = self._pairs(candidate)
            asked.append([voter.renew(each, seconds, completion.parker) for voter, each in pairs])
        shortest = min(self.longest_grant, *[each.request.lease for each in renewals])
        patient_until = now() + shortest / 5
        verdicts = [bool(jobs) and self._verdict(completion, jobs, patient_until) for jobs in asked]
        # A majority has just confirmed that nobody else can hold the user, so it is safe to take
        # the other servers too. Without them, restarts one at a time would wear the majority down.
        for (request, _, seconds, _), is_held in zip(renewals, verdicts, strict=True):
            for voter, ballot in self._pairs(self._candidates.get(request.token)):
                if is_held:
                    voter.retake(ballot, seconds, completion.parker)
        return verdicts

    def release(self, releases: Sequence[Release]) -> list[bool | None]:
        completion = Completion()
        candidates = [self._candidates.get(each.request.token) for each in releases]
        asked = [self._withdraw(candidate, completion) for candidate in candidates]
        self._local_queue.release(releases)
        found: list[bool | None] = []  # never None, as each voter has a backlog of its own
        for release, jobs in zip(releases, asked, strict=True):
            self._candidates.pop(release.request.token, None)
            found.append(bool(jobs) and self._verdict(completion, jobs, 0) is not False)
        return found

    def inspect(self, key: str) -> Inspection:
        tally = self._ask_all(lambda: InspectCall(key))
        seen = [holder for job in tally.answered for holder in job.answer.holders]
        votes, unheard = Counter(holder.id for holder in seen), tally.size - len(tally.answered)
        holders = {each.id: each for each in seen if votes[each.id] + unheard >= tally.majority}
        here = self._local_queue.inspect(key)
        trying = [each for each in here.holders if not any(h.startswith(each.id) for h in holders)]
        grace = tally.quarantine(self._quarantine, moment := now())
        left = grace.ends_at - moment if grace else 0.0
        return Inspection(list(holders.values()), trying + here.waiters, left)

    def evict(self, key: str, holder_id: str) -> bool:
        tally = self._ask_all(lambda: EvictCall(key, holder_id))
        for holder in self._local_queue.inspect(key).holders:
            if holder_id.startswith(holder.id):
                self._local_queue.evict(key, holder.id)
        return tally.count(True) > 0

    def primaries(self) -> list[Server]:
        return [voter.server for voter in self._voters]

    def close(self) -> None:
        for voter in self._voters:
            voter.close()

    def _ask_all(self, make: Callable[[], InspectCall | EvictCall]) -> Tally:
        completion = Completion()
        jobs = [voter.ask(make, completion.parker) for voter in self._voters]
        tally = _wait_for(completion, lambda: Tally(self._voters, jobs), Tally.is_complete)
        if len(tally.answered) < tally.majority:
            raise tally.failure()
        return tally

    def _put_to_vote(self, candidate: _Candidate) -> Vote:
        if not candidate.ballots:
            # A token for each try, or a late copy of one's release would free the next one's grant.
            token = candidate.request.token + os.urandom(4).hex()
            request = candidate.request._replace(token=token)
            candidate.ballots = [Ballot(request) for _ in self._voters]
        completion, asked_at = Completion(), now()
        jobs = [voter.acquire(each, completion.parker) for voter, each in self._pairs(candidate)]
        count = partial(Vote, self._voters, jobs, self._quarantine, asked_at)
        return _wait_for(completion, count, Vote.is_decided)

    def _give_back(self, candidate: _Candidate) -> None:
        """Release what a lost vote has taken, and wait for the voters that had granted it."""
        completion = Completion()
        granted = [ballot.is_granted for ballot in candidate.ballots]
        jobs = self._withdraw(candidate, completion)
        candidate.ballots = []
        awaited = [each for each in zip(self._voters, jobs, granted, strict=True) if each[2]]
        while False in [job.done or voter.lags() for voter, job, _ in awaited]:
            completion.sleep(LAGS_AFTER / 4)

    def _withdraw(self, candidate: _Candidate | None, completion: Completion) -> list[Job]:
        return [voter.release(each, completion.parker) for voter, each in self._pairs(candidate)]

    def _pairs(self, candidate: _Candidate | None) -> list[tuple[Voter, Ballot]]:
        return list(zip(self._voters, candidate.ballots if candidate else (), strict=False))

    def _verdict(
        self,
        completion: Completion,
        jobs: Sequence[Job],
        patient_until: float,
    ) -> bool | None:
        """What a majority says of a grant: True that it is there, False that it is not.

        Before `patient_until`, even a voter that lags is waited for if it could tip the balance.
        """

        def is_decided(tally: Tally) -> bool:
            if max(tally.count(True), tally.count(False)) >= tally.majority:
                return True
            return tally.has_heard_all() if now() < patient_until else tally.is_complete()

        tally = _wait_for(completion, lambda: Tally(self._voters, jobs), is_decided)
        if tally.count(True) >= tally.majority:
            return True
        return False if tally.count(False) >= tally.majority else None


def _wait_for(completion: Completion, count: Callable[[], T], is_decided: Callable[[T], bool]) -> T:
    while not is_decided(tally := count()):
        completion.sleep(LAGS_AFTER / 4)
    return tally


def _try_later(candidate: _Candidate, holders: Sequence[Contender] = ()) -> Busy:
    return Busy(
        is_queued=True,
        recheck=_random.uniform(0, base.POLL),
        held_elsewhere=bool(candidate.held_elsewhere),
        will_wake=False,
        holders=holders,
    )


def _wait_out(grace: Grace, request: Request, holders: Sequence[Contender]) -> Busy:
    """The request asks again meanwhile, to keep its turn in the process and hear older servers."""
    left = grace.ends_at - now() + _random.uniform(0, base.POLL)
    recheck = min(left, base.KEEP_ALIVE, request.lease / 3)
    return Busy(True, recheck, held_elsewhere=True, holders=holders, grace=grace)
