"""One server as its callers share it: their connections, behind its breaker."""

from collections.abc import Sequence
from functools import partial

from ..base import OnBreaker
from .batcher import Batchers
from .breaker import Breaker
from .calls import Call
from .claims import ClaimSender
from .connection import Connection
from .server import Server


class Node:
    def __init__(self, server: Server, on_breaker: OnBreaker) -> None:
        self.server = server
        self.breaker = Breaker(server, on_breaker)
        self.claims = ClaimSender(server)
        self._batchers = Batchers(partial(Connection, server))

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        breaker = self.breaker
        if breaker.failures:
            calls = breaker.admit(calls)
        if calls:
            self._batchers.for_caller().exchange(calls)
            # The breaker counts only acquires, and one always comes alone. It need not hear of a
            # grant unless it has counted failures.
            if breaker.failures or type(calls[0].reply) is not int:
                breaker.record(calls)

    def node_for(self, key: str) -> "Node":
        return self

    def primaries(self) -> list[Server]:
        return [self.server]

    def is_primary(self, server: Server) -> bool:
        return server is self.server

    def close(self, *, wait: bool = True) -> None:
        self.breaker.close(wait=wait)
        self._batchers.close()
        self.claims.close()
