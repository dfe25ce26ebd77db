"""One node's thread and connection, so that no caller has to wait for that node."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from redis import RedisError

from ..._errors import LockUsageError
from ..._log import log
from ..._runtime.bell import Bell
from ..._runtime.worker import Worker, wait_until
from ..base import OnBreaker, Request, StoreDown, StoreError
from ..redis.breaker import Breaker
from ..redis.calls import Acquire, Evict, Inspect, Release, Renew
from ..redis.faults import fault_from
from ..redis.link import Link
from ..redis.server import Server

LAGS_AFTER = 0.1
RETRY_PAUSE = 0.2
GIVE_BACK_PATIENCE = 120.0  # a frozen server runs the acquires in its buffers when it thaws

AnyCall = Acquire | Renew | Release | Inspect | Evict


class Ballot(Request):
    """One try's request to one node. Only that node's courier changes what it knows of it."""

    __slots__ = ("is_withdrawn", "was_cast")

    def __init__(self, request: Request, token: str) -> None:
        super().__init__(request.key, request.scope, request.label, request.lease, max_waiters=0)
        self.token = token
        self.was_cast = self.is_withdrawn = False


class Job:
    """`make` runs just before sending, when the node's earlier answers are known."""

    __slots__ = ("answer", "bell", "done", "make", "run_id", "started_by", "was_restarted")

    def __init__(self, make: Callable[[], AnyCall | None], bell: Bell | None) -> None:
        self.make = make
        self.bell = bell
        self.done = False
        self.answer: Any = None  # the call's result or its error, or False if there was no call
        self.run_id = ""
        self.started_by: float | None = None
        self.was_restarted = False

    def finish(self, answer: object) -> None:
        self.answer, self.done = answer, True
        if self.bell is not None:
            self.bell.ring()


class Courier:
    """Jobs run in the order given, so a release never overtakes its acquire."""

    def __init__(self, server: Server, on_breaker: OnBreaker) -> None:
        self.server = server
        self._link = Link(server)
        self._breaker = Breaker(server, on_breaker)
        self._jobs: deque[Job] = deque()
        self._owed: dict[Ballot, float] = {}  # releases, and when to stop trying
        self._next_retry = 0.0
        self._silent_since = inf
        self._first_run_id = self._last_refusal = ""
        self._is_sending = self._closed = False
        self._worker = Worker(
            self._step, on_thread_end=self._link.close, on_process_exit=self._drain
        )

    def lags(self) -> bool:
        return monotonic() > self._silent_since + LAGS_AFTER

    def acquire(self, ballot: Ballot, bell: Bell) -> Job:
        job = Job(lambda: None if ballot.is_withdrawn else Acquire(ballot, queue=False), bell)
        if error := self._breaker.refusal():
            job.finish(fault_from(error, self.server))
            return job
        ballot.was_cast = True
        return self._send(job)

    def renew(self, ballot: Ballot, seconds: float, bell: Bell) -> Job:
        return self._send(Job(lambda: Renew(ballot, seconds) if ballot.fence else None, bell))

    def release(self, ballot: Ballot, bell: Bell) -> Job:
        """If this fails, it is tried again until the node answers."""
        ballot.is_withdrawn = True
        job = Job(lambda: self._start_release(ballot), bell)
        if not ballot.was_cast:
            job.finish(False)
            return job
        return self._send(job)

    def ask(self, make: Callable[[], Inspect | Evict], bell: Bell) -> Job:
        return self._send(Job(make, bell))

    def close(self) -> None:
        self._closed = True
        self._breaker.close(wait=False)
        self._worker.stop(patience=0 if self.lags() else 3 * self.server.timeout)

    def _drain(self) -> None:
        """The caller went on at the majority, and the process may end before this node is told."""
        wait_until(lambda: self.lags() or not (self._jobs or self._is_sending), self.server.timeout)

    def _send(self, job: Job) -> Job:
        self._jobs.append(job)
        self._worker.wake()
        return job

    def _start_release(self, ballot: Ballot) -> Release | None:
        if not ballot.needs_release:
            return None
        self._owed.setdefault(ballot, monotonic() + max(GIVE_BACK_PATIENCE, ballot.lease))
        return Release(ballot)

    def _step(self) -> float | None:
        self._is_sending = True
        jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
        if self._owed and monotonic() >= self._next_retry:
            self._next_retry = monotonic() + RETRY_PAUSE
            retries = [Job(partial(Release, ballot), None) for ballot in self._owed]
            jobs = retries + jobs
        try:
            self._run(jobs)
        except Exception as error:
            for job in jobs:
                if not job.done:
                    job.finish(StoreError(f"the call to {self.server.description} failed: {error}"))
            raise
        finally:
            self._is_sending = False
        now = inf if self._closed else monotonic()
        self._owed = {
            b: limit for b, limit in self._owed.items() if b.needs_release and now < limit
        }
        if self._jobs:
            return monotonic()
        return self._next_retry if self._owed else None

    def _run(self, jobs: list[Job]) -> None:
        calls: dict[Job, AnyCall] = {}
        for job in jobs:
            if call := job.make():
                calls[job] = call
            else:
                job.finish(False)
        if not calls:
            return
        self._silent_since = min(self._silent_since, monotonic())
        self._link.exchange(batch := list(calls.values()))
        self._breaker.record(batch)
        for job, call in calls.items():
            if not isinstance(call.reply, RedisError):
                self._silent_since = inf
                self._first_run_id = self._first_run_id or self._link.run_id
            job.run_id = self._link.run_id
            # If the connection broke during the batch, the age is that of a later process.
            job.started_by = self._link.started_by
            job.was_restarted = self._link.run_id != self._first_run_id
            job.finish(self._result_of(call))

    def _result_of(self, call: AnyCall) -> object:
        try:
            result = call.result()
            if isinstance(call.reply, RedisError):  # a renewal or release, which says only None
                raise fault_from(call.reply, self.server)
            if isinstance(call, Acquire) and self._link.started_by is None:
                raise LockUsageError(f"a Quorum needs INFO on {self.server.place}, for its age")
            return result
        except (StoreError, LockUsageError) as error:
            # The majority would hide this for good. The breaker logs outages.
            if not isinstance(error, StoreDown) and str(error) != self._last_refusal:
                self._last_refusal = str(error)
                log.warning("%s", error)
            return error.with_traceback(None)
