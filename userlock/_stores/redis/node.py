"""One server as its callers share it: their lines, behind its breaker."""

from collections.abc import Callable, Sequence
from functools import partial

from ..base import OnBreaker
from .breaker import Breaker
from .calls import Call, Claim
from .claim_link import ClaimLink
from .line import Lines
from .link import Link
from .server import Server


class Node:
    def __init__(self, server: Server, on_breaker: OnBreaker) -> None:
        self.server = server
        self.breaker = Breaker(server, on_breaker)
        self._lines = Lines(partial(Link, server))
        # Apart, or a claim would wait for the reply to the release that it follows.
        self._claims = Lines(partial(ClaimLink, server))

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        breaker = self.breaker
        if breaker.failures:
            calls = breaker.admit(calls)
        if calls:
            self._lines.for_caller().exchange(calls)
            if breaker.failures or type(calls[0].reply) is not int:  # an acquire comes alone
                breaker.record(calls)

    def post(self, claim: Claim) -> Callable[[], bool] | None:
        """If the claim was sent, returns a way to learn whether it has succeeded."""
        line = self._claims.for_caller()
        line.exchange([claim])

        def has_succeeded() -> bool:
            line.collect()
            return bool(claim.reply == 1)

        return None if isinstance(claim.reply, Exception) else has_succeeded

    def primaries(self) -> list[Server]:
        return [self.server]

    def is_primary(self, server: Server) -> bool:
        return server is self.server

    def twin(self) -> "Node":
        return Node(self.server, self.breaker.on_change)

    def close(self, *, wait: bool = True) -> None:
        self.breaker.close(wait=wait)
        self._lines.close()
        self._claims.close()
