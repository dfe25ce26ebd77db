"""The one place that releases: in the caller's thread if it can wait, or else in the background."""

from collections import deque
from collections.abc import Callable, Sequence

from .._runtime.clock import now
from .._runtime.worker import Worker, wait_until
from .._stores.backlog import ReleaseBacklog
from .._stores.base import Release, Store
from .._stores.per_server import PerServer
from .acquisition import Acquisition, Loss
from .renewer import Renewer
from .reporter import Reporter
from .states import Step
from .table import table
from .unfinished import unfinished


class Releaser:
    """Takes acquisitions from RELEASING to RELEASED."""

    def __init__(
        self,
        store: Callable[[], Store],
        renewers: PerServer[Renewer],
        reporter: Reporter,
        timeout: float,
    ) -> None:
        self._store = store
        self._renewers = renewers
        self._reporter = reporter
        self._table, self._unfinished = table.get(), unfinished.get()
        self._background = PerServer(lambda: _Background(store, self._clean_up_later, timeout))
        self.after_release: Callable[[], None] = lambda: None  # runs in the releasing thread

    def release(self, acquisitions: Sequence[Acquisition]) -> None:
        """Release them in one round trip. What gets no answer is retried in the background."""
        stored, releases = [], []
        for acquisition in acquisitions:
            release = acquisition.pending_release()
            if release and acquisition.outage is None:
                stored.append(acquisition)
                releases.append(release)
            elif release:  # Redis is down, so waiting for it would only cost a timeout
                self._background[acquisition.server].put(release)
        if releases:
            self._follow_up(stored, releases, self._store().release(releases))
        for acquisition in acquisitions:  # only now, as the next holder is waiting for the store
            self._clean_up(acquisition)
        self.after_release()

    def release_later(self, acquisition: Acquisition) -> None:
        """Leave all of it to the background. This waits for no store, and takes no mutex."""
        self._background[acquisition.server].put(acquisition)
        self.after_release()

    def withdraw(self, acquisition: Acquisition) -> None:
        """Give up in the background what the store may have of one that runs on without it."""
        if release := acquisition.pending_release():
            self._background[acquisition.server].put(release)

    def flush(self) -> None:
        for background in self._background.copy().values():
            background.flush()

    def close(self) -> None:
        self._background.close()

    def _follow_up(
        self, stored: list[Acquisition], releases: list[Release], answers: list[bool | None]
    ) -> None:
        for acquisition, release, found in zip(stored, releases, answers, strict=True):
            if found is None:
                self._background[acquisition.server].put(release)
            # Past its lease, the grant may have expired after the hold ended, which is no loss.
            elif not found and acquisition.entered_at and now() < acquisition.lasts_until:
                acquisition.lose(Loss.TAKEN, Step.FIND_GONE)

    def _clean_up(self, acquisition: Acquisition, may_report: bool = True) -> None:
        self._renewers[acquisition.server].forget(acquisition)
        self._table.leave(acquisition)
        if acquisition.unreported and may_report:
            self._reporter.report_end(acquisition)
        elif acquisition.unreported:
            self._reporter.later(self._reporter.report_end, acquisition)
        self._unfinished.pop(acquisition, None)
        acquisition.finish()

    def _clean_up_later(self, acquisition: Acquisition) -> Release | None:
        self._clean_up(acquisition, may_report=False)
        return acquisition.pending_release()


class _Background:
    """Callers reach its thread through single deque operations, which no interrupt can split."""

    def __init__(
        self,
        store: Callable[[], Store],
        clean_up: Callable[[Acquisition], Release | None],
        timeout: float,
    ) -> None:
        self._clean_up = clean_up
        self._timeout = timeout
        self._inbox: deque[Acquisition | Release] = deque()
        self._store = store
        self._backlog = ReleaseBacklog()
        self._closed = False
        self._worker = Worker(self._step, on_process_exit=self.flush)

    def put(self, work: Acquisition | Release) -> None:
        self._inbox.append(work)
        self._worker.wake()

    def flush(self) -> None:
        """Send what is owed now, and wait a while for that, as the process may be about to end."""
        if self._inbox or self._backlog:
            self._backlog.hurry()
            self._worker.wake()
            wait_until(lambda: not self._inbox and not self._backlog, self._timeout)

    def close(self) -> None:
        """What is owed now or later gets one more try."""
        self._closed = True
        self._worker.stop(patience=3 * self._timeout)

    def _step(self) -> float | None:
        while self._inbox:
            work = self._inbox[0]
            if release := self._clean_up(work) if isinstance(work, Acquisition) else work:
                self._backlog.add(release)
                self._backlog.hurry()
            self._inbox.popleft()  # only now, or flush() could find it in neither
        is_last_try = self._closed
        if batch := self._backlog.due(is_last_try=is_last_try):
            self._backlog.record(batch, self._store().release(batch), is_last_try=is_last_try)
        return now() if self._inbox else self._backlog.next_try()
