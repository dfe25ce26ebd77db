"""Counting the voters' answers."""

from collections.abc import Sequence

from ..._contender import Contender
from ..._errors import LockUsageError
from ..base import Busy, Grace, Granted, StoreDown, StoreError
from .voter import Job, Voter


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

    def quarantine(self, seconds: float, asked_at: float) -> Grace | None:
        return _quarantine_of(self.answered, self.majority, seconds, asked_at)

    def is_held_elsewhere(self) -> bool:
        return True in [
            isinstance(j.answer, Busy) and j.answer.held_elsewhere for j in self.answered
        ]

    def _outages(self) -> int:
        return sum([isinstance(error, StoreDown) for error in self.errors])


class Vote(Tally):
    """The answers to an acquire that was asked at `asked_at`."""

    def __init__(
        self, voters: Sequence[Voter], jobs: Sequence[Job], quarantine: float, asked_at: float
    ) -> None:
        super().__init__(voters, jobs)
        if len({job.run_id for job in self.answered}) < len(self.answered):
            raise LockUsageError("two nodes of this Quorum are the same server")
        self._grants = [job for job in self.answered if isinstance(job.answer, Granted)]
        self.is_opposed = len(self._grants) < len(self.answered)
        self._is_outvoted = len(self.answered) - len(self._grants) >= self.majority
        has_the_votes = len(self._grants) >= self.majority
        voting = self._grants if has_the_votes else self.answered
        grace = _quarantine_of(voting, self.majority, quarantine, asked_at)
        self._is_won = has_the_votes and grace is None
        self.grace = None if self._is_outvoted else grace

    def is_won(self) -> bool:
        return self._is_won

    def holders(self) -> list[Contender]:
        refusals = [job.answer for job in self.answered if isinstance(job.answer, Busy)]
        return list({each.id: each for busy in refusals for each in busy.holders}.values())

    def is_decided(self) -> bool:
        if self._is_won or self._is_outvoted:
            return True
        # Where young servers keep the request from winning, a slow one's vote is worth waiting for.
        needs_the_rest = len(self.answered) >= self.majority and not self.is_opposed
        return self.has_heard_all() if needs_the_rest else self.is_complete()


def _quarantine_of(
    jobs: Sequence[Job], majority: int, seconds: float, asked_at: float
) -> Grace | None:
    """The time for which too few of these servers could vote, if `asked_at` is within it.

    A server that has just started may have forgotten a lock.
    """
    starts = sorted([job.started_by for job in jobs if job.started_by is not None])
    if not seconds or len(starts) < majority or starts[majority - 1] + seconds <= asked_at:
        return None
    return Grace(starts[majority - 1], starts[majority - 1] + seconds)
