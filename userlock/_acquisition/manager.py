"""The running parts of one `UserLock` in one process."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from .._contender import Inspection
from .._errors import LockClosed
from .._events import Listener
from .._mode import Mode, ModeHook
from .._options import Options
from .._runtime import native
from .._runtime.blocking import may_block
from .._runtime.clock import now
from .._runtime.process import this_process
from .._runtime.worker import wait_until
from .._stores import Backend
from .._stores.base import Request
from .._stores.per_server import PerServer
from .._stores.tokens import token_for_spelling, tokens_for
from .._stores.waiters import waiters, wake_all
from .._user import User
from .acquisition import Acquisition
from .releaser import Releaser
from .renewer import Renewer
from .reporter import Reporter
from .retrying import RetryWait
from .states import RUNNING
from .table import table
from .unfinished import unfinished

CLOSING_PACE = 0.01


class LockManager:
    def __init__(
        self,
        backend: Backend,
        namespace: str,
        timeout: float,
        retry_wait: RetryWait | None,
        mode: Mode | ModeHook,
        listeners: tuple[Listener, ...],
    ) -> None:
        self.address = backend.address
        self.namespace = namespace
        self.retry_wait = retry_wait
        self.mode = mode
        self.table, self.waiters, self.unfinished = table.get(), waiters.get(), unfinished.get()
        self.reporter = Reporter(listeners)
        self.store = backend.open(self.reporter.report_breaker)
        self.closed = self._has_ended = False
        self._process, self._tokens = this_process(), tokens_for(backend.address)
        self._timeout = timeout
        self.renewers = PerServer(lambda: Renewer(lambda: self.store, self.reporter, timeout))
        self.releaser = Releaser(lambda: self.store, self.renewers, self.reporter, timeout)

    def new_acquisition(
        self, key: str, user: User, options: Options, mode: Mode, main: Acquisition | None = None
    ) -> Acquisition:
        """`main` is given for the key of another spelling of its id."""
        token, scope = self._tokens.new(), options.scope
        if main is not None:
            token = token_for_spelling(main.request.token, len(main.other_spellings))
        lease, pid = min(options.lease, options.max_hold), self._process.pid
        terms = (lease, options.max_waiters, pid, mode is Mode.ENFORCE)
        request = Request(key, token, scope, options.label, *terms)
        return Acquisition(request, user, options, mode, self.address, self._process)

    def refuse_if_closed(self) -> None:
        if self.closed:
            raise LockClosed

    def inspect(self, key: str) -> Inspection:
        return self.store.inspect(key)

    def restart_max_hold(self, acquisitions: Sequence[Acquisition], starts_at: float) -> None:
        for acquisition in acquisitions:
            acquisition.restart_max_hold(starts_at)
            self.renewers[acquisition.server].watch(acquisition)

    def close(self, patience: float, own: Collection[Acquisition]) -> None:
        """Turn new holds away, wait for all acquisitions but `own`, and end the background work."""
        self.closed = True
        wake_all()
        finish = partial(self._finish_closing, now() + patience, own, native.running_task())
        if may_block():
            finish()
        else:  # as for a signal handler in gevent's hub, without which no hold could finish
            native.start_thread(partial(_in_own_thread, finish))

    def _finish_closing(self, deadline: float, own: Collection[Acquisition], task: object) -> None:
        def is_awaited(acquisition: Acquisition) -> bool:
            # A signal handler may have interrupted its own thread's wait or release.
            is_interrupted = acquisition.taker == task and acquisition.state not in RUNNING
            return acquisition not in own and not is_interrupted

        self._wait_for(is_awaited, deadline)
        running = {each for each in own if each.state in RUNNING}
        if running and now() < deadline:  # the caller's own holds must be renewed meanwhile too
            native.start_thread(
                partial(_in_own_thread, partial(self._end_after, running, deadline))
            )
        else:
            self._end_after((), deadline)

    def _wait_for(self, is_awaited: Callable[[Acquisition], bool], deadline: float) -> None:
        def are_finished() -> bool:
            ours = [each for each, manager in self.unfinished.copy().items() if manager is self]
            return self._has_ended or True not in map(is_awaited, ours)

        wait_until(are_finished, deadline - now(), pace=CLOSING_PACE)

    def _end_after(self, running: Collection[Acquisition], deadline: float) -> None:
        self._wait_for(running.__contains__, deadline)
        self._has_ended = True
        self.renewers.close()
        self._close_all_but_renewers()

    def _close_all_but_renewers(self) -> None:
        self.releaser.close()
        self.store.close()
        self.reporter.close(3 * self._timeout)


def _in_own_thread(work: Callable[[], None]) -> None:
    try:
        work()
    finally:
        native.tidy_up_thread()
