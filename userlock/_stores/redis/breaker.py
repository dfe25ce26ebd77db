"""One server's circuit breaker: during an outage, new callers hear of it at once."""

import logging
from time import monotonic

from redis import RedisError

from ..._runtime.worker import Worker
from ..base import StoreDown
from . import lua
from .faults import fault_from
from .link import Call, Link
from .record import keys_of
from .server import Server

log = logging.getLogger("userlock")

FAILURES_TO_OPEN = 5
PROBE_INTERVAL = 0.25
FORGET_AFTER = 60.0  # with no caller for so long, probing stops and the next one finds out


class Breaker:
    """Probes run in the background. Left to callers, they would keep the breaker open through
    a quiet spell, and the first double tap after it would fail open on a healthy server.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._link = Link(server)
        self._worker = Worker(
            self._probe, on_thread_end=self._link.close, on_process_exit=self.close
        )
        self._failures = 0
        self._last_failure = StoreDown()
        self._last_key = ""  # one that the ACL is known to be about
        self._last_caller = 0.0
        self._next_probe = 0.0
        self._stopped = False

    def refuse_if_open(self) -> None:
        if self._is_open():
            self._last_caller = monotonic()
            self._worker.wake_by(self._next_probe)
            raise _copy_of(self._last_failure)

    def record(self, key: str, fault: Exception | None) -> None:
        """Note how an acquire went."""
        if not isinstance(fault, StoreDown):
            # Also after a refused password, which an open breaker would pass off as an outage.
            if self._failures:
                self._failures = 0
                log.info("%s answers again", self._server.description)
            return
        self._last_failure, self._last_key = _copy_of(fault), key
        self._last_caller = monotonic()
        self._next_probe = monotonic() + PROBE_INTERVAL
        self._failures += 1
        if self._failures == 1:
            log.warning("%s", fault)
        if self._is_open():
            self._worker.wake()

    def close(self) -> None:
        self._stopped = True
        self._worker.stop(patience=3 * self._server.timeout)

    def _is_open(self) -> bool:
        return self._failures >= FAILURES_TO_OPEN and not self._stopped

    def _probe(self) -> float | None:
        if self._is_open() and monotonic() >= self._next_probe:
            call = Call(lua.PROBE, keys_of(self._last_key, "probe"))
            self._link.exchange([call])
            self._next_probe = monotonic() + PROBE_INTERVAL
            fault = isinstance(call.reply, RedisError) and fault_from(call.reply, self._server)
            if not isinstance(fault, StoreDown):
                self.record(self._last_key, None)
            elif monotonic() > self._last_caller + FORGET_AFTER:
                self._failures = FAILURES_TO_OPEN - 1
        if self._is_open():
            return self._next_probe
        self._link.close()
        return None


def _copy_of(failure: StoreDown) -> StoreDown:
    """A raised error gains a traceback, which would keep its request alive."""
    copy = StoreDown(*failure.args)
    copy.__cause__ = failure.__cause__
    return copy
