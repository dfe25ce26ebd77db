"""One server of a quorum, with a thread of its own, so that no caller has to wait for it."""

from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any

from redis import RedisError

from ..._errors import LockUsageError
from ..._log import log
from ..._runtime.clock import now
from ..._runtime.parker import Parker
from ..._runtime.worker import Worker, wait_until
from ..backlog import ReleaseBacklog
from ..base import Granted, OnBreaker, Release, Renewal, Request, StoreDown, StoreError
from ..redis.calls import AcquireCall, EvictCall, InspectCall, ReleaseCall, RenewCall
from ..redis.transport.breaker import Breaker
from ..redis.transport.call import Call
from ..redis.transport.faults import fault_from
from ..redis.transport.multiplexer import Multiplexer
from ..redis.transport.server import Server

LAGS_AFTER = 0.1

AnyCall = AcquireCall | RenewCall | ReleaseCall | InspectCall | EvictCall


class Ballot:
    """One try's request to one voter, and what that voter may hold of it."""

    __slots__ = ("fence", "in_doubt", "is_granted", "is_withdrawn", "request", "was_cast")

    def __init__(self, request: Request) -> None:
        self.request = request
        # Whoever gives out jobs writes these two, and the voter's thread the others.
        self.was_cast = self.is_withdrawn = False
        self.is_granted = self.in_doubt = False
        self.fence = 0


class Job:
    """`make` runs just before sending, when the voter's earlier answers are known."""

    def __init__(
        self, make: Callable[[], AnyCall | None], parker: Parker, ballot: Ballot | None = None
    ) -> None:
        self.make = make
        self.ballot = ballot
        self._parker = parker
        self.done = False
        self.answer: Any = False  # the call's result, or False if there was no call to make
        self.error: StoreError | LockUsageError | None = None
        self.run_id = ""
        self.started_by: float | None = None

    def finish(self, error: StoreError | LockUsageError | None = None) -> None:
        self.error, self.done = error, True
        self._parker.unpark()


class Voter:
    """Jobs run in the order given, so a release never overtakes its acquire."""

    def __init__(self, server: Server, on_breaker: OnBreaker) -> None:
        self.server = server
        self._multiplexer = Multiplexer(server)
        self._connection = self._multiplexer.connection
        self._breaker = Breaker(server, on_breaker)
        self._jobs: deque[Job] = deque()
        self._backlog = ReleaseBacklog()
        self._silent_since = inf
        self._last_refusal = ""
        self._is_sending = self._closed = False
        self._worker = Worker(
            self._step, on_thread_end=self._multiplexer.disconnect, on_process_exit=self._drain
        )

    def lags(self) -> bool:
        return now() > self._silent_since + LAGS_AFTER

    def acquire(self, ballot: Ballot, parker: Parker) -> Job:
        def make() -> AcquireCall | None:
            return None if ballot.is_withdrawn else AcquireCall(ballot.request, False, None)

        job = Job(make, parker, ballot)
        if error := self._breaker.refusal():
            job.finish(fault_from(error, self.server))
            return job
        ballot.was_cast = True
        return self._submit(job)

    def renew(self, ballot: Ballot, seconds: float, parker: Parker) -> Job:
        def make() -> RenewCall | None:
            renewal = Renewal(ballot.request, ballot.fence, seconds)
            return RenewCall(renewal) if ballot.fence else None

        return self._submit(Job(make, parker, ballot))

    def retake(self, ballot: Ballot, seconds: float, parker: Parker) -> None:
        """Ask again for a ballot that this server has forgotten, or never granted."""

        def make() -> AcquireCall | None:
            is_needed = not ballot.is_granted and not ballot.is_withdrawn
            request = ballot.request._replace(lease=seconds)
            return AcquireCall(request, False, None) if is_needed else None

        if not self._breaker.refusal():
            ballot.was_cast = True
            self._submit(Job(make, parker, ballot))

    def release(self, ballot: Ballot, parker: Parker) -> Job:
        """If this fails, it is tried again until the server answers."""

        def make() -> ReleaseCall | None:
            is_needed = ballot.is_granted or ballot.in_doubt
            return ReleaseCall(_release_of(ballot)) if is_needed else None

        ballot.is_withdrawn = True
        job = Job(make, parker, ballot)
        if not ballot.was_cast:
            job.finish()
            return job
        return self._submit(job)

    def ask(self, make: Callable[[], InspectCall | EvictCall], parker: Parker) -> Job:
        return self._submit(Job(make, parker))

    def close(self) -> None:
        self._closed = True
        self._breaker.close(wait=False)
        self._worker.stop(patience=0 if self.lags() else 3 * self.server.timeout)

    def _drain(self) -> None:
        """A caller goes on at the majority, so the process may end before this voter is told."""
        wait_until(lambda: self.lags() or not (self._jobs or self._is_sending), self.server.timeout)

    def _submit(self, job: Job) -> Job:
        self._jobs.append(job)
        self._worker.wake()
        return job

    def _step(self) -> float | None:
        self._is_sending = True
        jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
        try:
            self._run(jobs)
        except Exception as error:
            for job in jobs:
                if not job.done:
                    job.finish(StoreError(f"the call to {self.server.description} failed: {error}"))
            raise
        finally:
            self._is_sending = False
        return now() if self._jobs else self._backlog.next_try()

    def _run(self, jobs: list[Job]) -> None:
        calls: dict[Job, AnyCall] = {}
        for job in jobs:
            if call := job.make():
                calls[job] = call
            else:
                job.finish()
        is_last_try = self._closed
        owed = self._backlog.due(is_last_try=is_last_try)
        # Old releases go first, or their grants would refuse the acquires among the jobs.
        retries = [ReleaseCall(release) for release in owed]
        if not (batch := [*retries, *calls.values()]):
            return
        self._silent_since = min(self._silent_since, now())
        self._multiplexer.exchange(batch)
        if False in [isinstance(call.reply, RedisError) for call in batch]:
            self._silent_since = inf
        self._backlog.record(owed, [call.result() for call in retries], is_last_try=is_last_try)
        # The ballots come before anything that logs, since a log handler may raise.
        for job, call in calls.items():
            job.answer = None if isinstance(call.reply, RedisError) else call.result()
            if job.ballot is not None:
                self._update(job.ballot, call, job.answer)
        self._breaker.record(batch)
        for job, call in calls.items():
            job.run_id = self._connection.run_id
            # If the connection broke during the batch, the age is that of a later process.
            job.started_by = self._connection.started_by
            job.finish(self._error_of(call))

    def _update(self, ballot: Ballot, call: Call, answer: object) -> None:
        if isinstance(call, ReleaseCall):
            if answer is None:
                self._backlog.add(_release_of(ballot))
            ballot.is_granted = ballot.in_doubt = False
            return
        if isinstance(call, RenewCall):
            if answer is False and call.fence == ballot.fence:  # or it has been retaken since
                ballot.is_granted = False
            return
        ballot.in_doubt = ballot.in_doubt or call.unanswered > 0
        if isinstance(answer, Granted):
            ballot.is_granted, ballot.fence = True, answer.fence

    def _error_of(self, call: Call) -> StoreError | LockUsageError | None:
        if isinstance(call.reply, RedisError):
            error = fault_from(call.reply, self.server)
        elif isinstance(call, AcquireCall) and self._connection.started_by is None:
            error = LockUsageError(f"a Quorum needs INFO on {self.server.endpoint}, for its age")
        else:
            return None
        # While the others make a majority, no caller would ever see it. The breaker logs outages.
        if not isinstance(error, StoreDown) and str(error) != self._last_refusal:
            self._last_refusal = str(error)
            log.warning("%s", error)
        return error


def _release_of(ballot: Ballot) -> Release:
    return Release(ballot.request, ballot.fence, ballot.in_doubt)
