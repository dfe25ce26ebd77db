"""Releases that got no answer, and when to send them again."""

from collections.abc import Callable, Sequence

from .._runtime.clock import now
from .base import Release

BATCH = 256
RETRY_PAUSE = 0.2
PATIENCE = 120.0  # a frozen server runs the acquires in its buffers when it thaws


class ReleaseBacklog:
    """For one thread, except that any may ask its length or call `hurry`."""

    def __init__(self, send: Callable[[Sequence[Release]], list[bool | None]]) -> None:
        self._send = send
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

    def retry(self, *, is_last_try: bool) -> None:
        """Send them, if that is due."""
        if self._deadlines and (is_last_try or now() >= self._next_try):
            releases = list(self._deadlines)
            for start in range(0, len(releases), BATCH):
                batch = releases[start : start + BATCH]
                answers = self._send(batch)
                for release, answer in zip(batch, answers, strict=True):
                    if answer is not None:
                        del self._deadlines[release]
                if answers.count(None) == len(batch):
                    break  # the server is down, and each further batch would cost a timeout
            moment = now()
            self._deadlines = {
                release: deadline
                for release, deadline in self._deadlines.items()
                if moment < deadline and not is_last_try
            }
            self._next_try = moment + RETRY_PAUSE
