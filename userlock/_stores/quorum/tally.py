"""Counting the voters' answers."""

from collections.abc import Sequence
from math import inf

from ..._contender import Contender
from ..._errors import LockUsageError
from ..base import Busy, Granted, StoreDown, StoreError
from .voter import Job, Voter

STARTED_TOGETHER = 3.0  # seconds; a server's age is known to within two


class Tally:
    """The answers so far to one question, with a job for each voter."""

    def __init__(self, voters: Sequence[Voter], jobs: Sequence[Job]) -> None:
        self.size = len(jobs)
        self.majority = self.size // 2 + 1
        done = [job.done for job in jobs]  # read once, as the voters go on
        finished = [job for job, is_done in zip(jobs, done, strict=True) if is_done]
        self.errors = [job.error for job in finished if job.error is not None]
        self.answered = [job for job in finished if job.error is None]
        self._pending = [each for each, is_done in zip(voters, done, strict=True) if not is_done]

    def count(self, answer: object) -> int:
        return [job.answer for job in self.answered].count(answer)

    def has_heard_all(self) -> bool:
        return not self._pending

    def is_complete(self) -> bool:
        """Whether a majority has answered or failed, and only voters that lag are left."""
        has_majority = max(len(self.answered), self._outages()) >= self.majority
        all_lag = False not in [voter.lags() for voter in self._pending]
        return self.has_heard_all() or (has_majority and all_lag)

    def failure(self) -> StoreError | LockUsageError:
        """Why no majority answered. A refusal is never passed off as an outage."""
        refusals = [error for error in self.errors if not isinstance(error, StoreDown)]
        if refusals and self._outages() < self.majority:
            return refusals[0]
        cause = next(error for error in self.errors if isinstance(error, StoreDown))
        failure = StoreDown(f"no majority of {self.size} servers answers; {cause}")
        failure.__cause__ = cause.__cause__
        return failure

    def is_held_elsewhere(self) -> bool:
        return True in [
            isinstance(j.answer, Busy) and j.answer.held_elsewhere for j in self.answered
        ]

    def _outages(self) -> int:
        return sum([isinstance(error, StoreDown) for error in self.errors])


class Vote(Tally):
    """The answers to an acquire. A server started after `young_since` may have forgotten one."""

    def __init__(
        self, voters: Sequence[Voter], jobs: Sequence[Job], young_since: float, *, strict: bool
    ) -> None:
        super().__init__(voters, jobs)
        if len({job.run_id for job in self.answered}) < len(self.answered):
            raise LockUsageError("two nodes of this Quorum are the same server")
        self._strict = strict
        self._grants = [job for job in self.answered if isinstance(job.answer, Granted)]
        self._young = [job for job in self._grants if _start_of(job) > young_since]
        self.is_opposed = len(self._grants) < len(self.answered)
        self.is_certain = len(self._grants) - len(self._young) >= self.majority

    def is_won(self) -> bool:
        if self.is_certain:
            return True
        if self._strict or self.is_opposed:
            return False
        # A holder has a majority, so unless a majority forgot it, somebody would have said no.
        if len(self._grants) == self.size:
            return True
        # Servers that all started together are a new quorum, which had no holder to forget.
        founded = min(map(_start_of, self._grants), default=inf) + STARTED_TOGETHER
        late = [job for job in self._young if job.was_restarted or _start_of(job) > founded]
        return len(self._grants) - len(late) >= self.majority and self.is_complete()

    def holders(self) -> list[Contender]:
        refusals = [job.answer for job in self.answered if isinstance(job.answer, Busy)]
        return list({each.id: each for busy in refusals for each in busy.holders}.values())

    def is_decided(self) -> bool:
        is_outvoted = len(self.answered) - len(self._grants) >= self.majority
        if self.is_won() or is_outvoted:
            return True
        # Where young servers keep it from winning, a slow one's vote is worth waiting for.
        needs_the_rest = len(self.answered) >= self.majority and not self.is_opposed
        return self.has_heard_all() if needs_the_rest else self.is_complete()


def _start_of(job: Job) -> float:
    return inf if job.started_by is None else job.started_by
