"""Releases that got no answer, and when to send them again."""

from collections.abc import Sequence
from itertools import islice
from math import inf

from .._runtime.clock import now
from .base import Release

BATCH = 256
RETRY_PAUSE = 0.2
PATIENCE = 120.0  # a frozen server runs the acquires in its buffers when it thaws


class ReleaseBacklog:
    """For one thread, except that any may ask its length or call `hurry`."""

    def __init__(self) -> None:
        self._deadlines: dict[Release, float] = {}
        self._next_try = 0.0

    def __len__(self) -> int:
        return len(self._deadlines)

    def add(self, release: Release) -> None:
        self._deadlines[release] = now() + max(PATIENCE, release.request.lease)

    def hurry(self) -> None:
        """Skip the pause before the next try."""
        self._next_try = 0.0

    def next_try(self) -> float | None:
        return self._next_try if self._deadlines else None

    def due(self, *, is_last_try: bool) -> list[Release]:
        """The batch to send now, which may be empty."""
        return [*islice(self._deadlines, BATCH)] if is_last_try or now() >= self._next_try else []

    def record(
        self, batch: Sequence[Release], answers: Sequence[bool | None], *, is_last_try: bool
    ) -> None:
        for release, answer in zip(batch, answers, strict=True):
            if answer is not None:
                del self._deadlines[release]
        if None in answers:
            moment = inf if is_last_try else now()
            self._deadlines = {each: end for each, end in self._deadlines.items() if moment < end}
            self._next_try = now() + RETRY_PAUSE
