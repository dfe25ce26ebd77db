"""One server's circuit breaker: during an outage, new callers hear of it at once."""

from collections.abc import Callable, Sequence
from logging import WARNING

from redis import RedisError

from ...._log import log, log_sparingly
from ...._runtime.clock import now
from ...._runtime.worker import Worker
from ...base import OnBreaker
from .call import Call, CountedCall
from .faults import TooFewReplicas, fault_from, is_from_proxy, is_outage
from .multiplexer import Multiplexer
from .server import Server

FAILURES_TO_OPEN = 5
PROBE_INTERVAL = 0.25
FORGET_AFTER = 60.0  # with no caller for so long, a breaker closes, and the next finds out


class Breaker:
    """Probes run in the background. Left to callers, they would keep the breaker open through
    a quiet spell, and the first double tap after it would fail open on a healthy server.

    `on_change` hears of an opening from the caller that caused it. It hears of the closing from
    the probing thread, whatever the reason for it, and only after it has heard of the opening.
    """

    def __init__(self, server: Server, on_change: OnBreaker) -> None:
        self._on_change = on_change
        self._server = server
        self._probes = Multiplexer(server)
        self._worker = Worker(
            self._step, on_thread_end=self._probes.disconnect, on_process_exit=self.close
        )
        self.failures = 0  # round trips in a row, however many calls each had
        self._last_failed_at = 0.0
        self._last_error = RedisError()
        # The probe uses the key of a call that failed, since an ACL may forbid any other.
        self._new_probe: Callable[[], Call]
        self._last_caller = 0.0
        self._next_probe = 0.0
        self._opening: dict[str, object] = {}  # names the call that reports the present opening
        self._owes_closing = self._stopped = False

    def is_open(self) -> bool:
        return self.failures >= FAILURES_TO_OPEN and not self._stopped

    def refusal(self) -> RedisError | None:
        """The error for a new caller, if the breaker is open."""
        if not self.is_open():
            return None
        self._last_caller = now()
        self._worker.wake_by(self._next_probe)
        return self._last_error

    def admit(self, calls: Sequence[Call]) -> Sequence[Call]:
        """Finish the calls of new callers if the breaker is open, and return the others."""
        if not self.is_open():
            return calls
        for call in calls:
            # A waiter is let through, or its place in the queue would expire.
            if isinstance(call, CountedCall) and call.is_newcomer and (error := self.refusal()):
                call.fail(error, self._server)
        return [call for call in calls if not call.done]

    def record(self, calls: Sequence[Call]) -> None:
        """Note how the counted calls among these finished calls went."""
        for call in calls:
            if not (self.failures or isinstance(call.reply, RedisError)):
                continue  # all is well, as it was
            if not isinstance(call, CountedCall):
                continue
            if isinstance(call.reply, RedisError) and is_from_proxy(call.reply):
                # Other keys may be on other servers behind the proxy, and be served.
                fault = fault_from(call.reply, self._server)
                log_sparingly("a proxy reports an outage: %s", fault, level=WARNING)
            elif is_outage(call.reply, self._server):
                if call.failed_at > self._last_failed_at:
                    self._note_failure(call)
            elif self.failures and not self._leaves_replicas_untested(call):
                # Also after a refused password, which an open breaker would pass off as an outage.
                self._note_recovery()

    def close(self, *, wait: bool = True) -> None:
        self._stopped = True
        self._worker.stop(patience=3 * self._server.timeout if wait else 0)

    def _leaves_replicas_untested(self, call: Call) -> bool:
        """The outage is a lack of replicas, and the reply is a "busy", which waits for none."""
        return isinstance(self._last_error, TooFewReplicas) and isinstance(call.reply, list)

    def _note_failure(self, call: CountedCall) -> None:
        self._last_failed_at = call.failed_at
        self._last_error, self._new_probe = call.reply, call.probe
        self._last_caller = now()
        self._next_probe = now() + PROBE_INTERVAL
        self.failures += 1
        if self.failures == 1:
            log.warning("%s", fault_from(call.reply, self._server))
        if self.is_open():
            self._report_opening()

    def _note_recovery(self) -> None:
        self.failures = 0
        log.info("%s answers again", self._server.description)

    def _step(self) -> float | None:
        if self.is_open() and now() >= self._next_probe:
            self._probe()
        if self._owes_closing and not self.is_open():
            self._owes_closing = False
            self._on_change(self._server.description, None)
            self._opening.clear()
        if self.is_open():
            self._report_opening()  # the breaker may have opened again during that report
            return self._next_probe
        self._probes.disconnect()
        return None

    def _probe(self) -> None:
        call = self._new_probe()
        self._probes.exchange([call])
        self._next_probe = now() + PROBE_INTERVAL
        if not is_outage(call.reply, self._server):
            self._note_recovery()
        elif now() > self._last_caller + FORGET_AFTER:
            self.failures = FAILURES_TO_OPEN - 1

    def _report_opening(self) -> None:
        this_call = object()
        try:
            if self._opening.setdefault("by", this_call) is this_call:
                self._worker.wake()  # first, as a listener may be slow
                self._on_change(self._server.description, self._last_error)
        finally:
            if self._opening.get("by") is this_call:
                self._owes_closing = True
                self._worker.wake()
