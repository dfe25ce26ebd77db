"""One server as its callers share it: their connections, behind its breaker."""

from collections.abc import Callable, Sequence

from ...base import OnBreaker
from .breaker import Breaker
from .call import Call
from .greeting import Greet
from .multiplexers import Multiplexers
from .server import Address, Server


class Node:
    def __init__(
        self,
        server: Server,
        greet: Greet | None,
        on_breaker: OnBreaker,
        should_reconnect: Callable[[], bool] = lambda: True,
    ) -> None:
        self.server = server
        self.breaker = Breaker(server, on_breaker)
        self.multiplexers = Multiplexers(server, greet, should_reconnect)

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        if calls := self.breaker.admit(calls):
            self.multiplexers.for_caller().exchange(calls)
            self.breaker.record(calls)

    def node_for(self, key: str) -> "Node":
        return self

    def address_of(self, key: str) -> Address | None:
        return self.server.address

    def primaries(self) -> list[Server]:
        return [self.server]

    def is_primary(self, server: Server) -> bool:
        return server is self.server

    def close(self, *, wait: bool = True) -> None:
        self.breaker.close(wait=wait)
        self.multiplexers.close()
