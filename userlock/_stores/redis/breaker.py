"""One server's circuit breaker: during an outage, new callers hear of it at once."""

import logging
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from ..._runtime import native
from ..base import StoreDown

log = logging.getLogger("userlock")

FAILURES_TO_OPEN = 5
PROBE_INTERVAL = 0.5

T = TypeVar("T")


class Breaker:
    def __init__(self, server: str) -> None:
        self._server = server
        self._mutex = native.new_lock()
        self._failures = 0
        self._last_failure = StoreDown()
        self._next_probe = 0.0
        self._probe: object = None

    def call(self, attempt: Callable[[], T], *, may_refuse: bool) -> T:
        """Run `attempt` and note how it went, or raise `StoreDown` while the breaker is open."""
        try:
            if may_refuse and self._failures >= FAILURES_TO_OPEN:
                self._become_probe(attempt)
            return self._observe(attempt)
        finally:
            if self._probe is attempt:
                self._probe = None

    def _become_probe(self, attempt: object) -> None:
        with self._mutex:
            if self._probe is not None or monotonic() < self._next_probe:
                raise StoreDown(*self._last_failure.args) from self._last_failure.__cause__
            self._probe = attempt

    def _observe(self, attempt: Callable[[], T]) -> T:
        try:
            result = attempt()
        except StoreDown as failure:
            # A copy, since the failure's traceback would keep its request alive.
            last = StoreDown(*failure.args)
            last.__cause__ = failure.__cause__
            with self._mutex:
                self._last_failure = last
                self._next_probe = monotonic() + PROBE_INTERVAL
                self._failures += 1
                first = self._failures == 1
            if first:
                log.warning("%s", failure)
            raise
        except Exception:
            # Say, a refused password. An open breaker would pass that off as an outage.
            self._failures = 0
            raise
        if self._failures:
            self._failures = 0
            log.info("%s answers again", self._server)
        return result
