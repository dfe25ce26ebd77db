"""One server's circuit breaker: during an outage, new callers hear of it at once."""

from collections.abc import Sequence
from time import monotonic

from redis import RedisError

from ..._log import log
from ..._runtime.worker import Worker
from ..base import OnBreaker
from .calls import Acquire, Call, Probe
from .faults import TooFewReplicas, fault_from, is_outage
from .link import Link
from .server import Server

FAILURES_TO_OPEN = 5
PROBE_INTERVAL = 0.25
FORGET_AFTER = 60.0  # with no caller for so long, probing stops and the next one finds out


class Breaker:
    """Probes run in the background. Left to callers, they would keep the breaker open through
    a quiet spell, and the first double tap after it would fail open on a healthy server.
    """

    def __init__(self, server: Server, on_change: OnBreaker) -> None:
        self.on_change = on_change
        self._is_announced = False
        self._server = server
        self._link = Link(server)
        self._worker = Worker(
            self._probe, on_thread_end=self._link.close, on_process_exit=self.close
        )
        self.failures = 0
        self._last_error = RedisError()
        self._last_key = ""  # one that the ACL is known to be about
        self._last_caller = 0.0
        self._next_probe = 0.0
        self._stopped = False

    def is_open(self) -> bool:
        return self.failures >= FAILURES_TO_OPEN and not self._stopped

    def refusal(self) -> RedisError | None:
        """The error for a new caller, if the breaker is open."""
        if not self.is_open():
            return None
        self._last_caller = monotonic()
        self._worker.wake_by(self._next_probe)
        return self._last_error

    def admit(self, calls: Sequence[Call]) -> Sequence[Call]:
        """Finish the calls of new callers if the breaker is open, and return the others."""
        if not self.is_open():
            return calls
        for call in calls:
            # One with a place must be able to keep it.
            is_new = isinstance(call, Acquire) and not call.request.standing
            if is_new and (error := self.refusal()):
                call.finish(error, self._server)
        return [call for call in calls if not call.done]

    def record(self, calls: Sequence[Call]) -> None:
        """Note how the acquires among finished calls went."""
        for call in calls:
            if not isinstance(call, Acquire):
                continue
            if is_outage(call.reply, self._server):
                self._note_failure(call)
            elif self.failures and not self._skips_replicas(call):
                # Also after a refused password, which an open breaker would pass off as an outage.
                self._note_recovery()

    def forget(self) -> None:
        """The server has been replaced, and an alert on its breaker should end."""
        self._announce(None)

    def close(self, *, wait: bool = True) -> None:
        self._stopped = True
        self._worker.stop(patience=3 * self._server.timeout if wait else 0)

    def _skips_replicas(self, call: Call) -> bool:
        """A "busy" says nothing of the replicas."""
        return isinstance(self._last_error, TooFewReplicas) and isinstance(call.reply, list)

    def _note_failure(self, call: Call) -> None:
        self._last_error, self._last_key = call.reply, call.key
        self._last_caller = monotonic()
        self._next_probe = monotonic() + PROBE_INTERVAL
        self.failures += 1
        if self.failures == 1:
            log.warning("%s", fault_from(call.reply, self._server))
        if self.is_open():
            self._worker.wake()
            self._announce(call.reply)

    def _note_recovery(self) -> None:
        self.failures = 0
        log.info("%s answers again", self._server.description)
        self._announce(None)

    def _announce(self, cause: RedisError | None) -> None:
        was_open, self._is_announced = self._is_announced, cause is not None
        if was_open != (cause is not None):
            self.on_change(self._server.description, cause)

    def _probe(self) -> float | None:
        if self.is_open() and monotonic() >= self._next_probe:
            call = Probe(self._last_key)
            self._link.exchange([call])
            self._next_probe = monotonic() + PROBE_INTERVAL
            if not is_outage(call.reply, self._server):
                self._note_recovery()
            elif monotonic() > self._last_caller + FORGET_AFTER:
                self.failures = FAILURES_TO_OPEN - 1
        if self.is_open():
            return self._next_probe
        self._link.close()
        return None
