"""Takes each call to the primary that has its key, through failovers and slot migrations."""

from collections.abc import Callable, Sequence
from functools import partial

from redis import exceptions

from ...._runtime.clock import now
from ...base import OnBreaker
from .call import Call
from .discovery import Discovery
from .faults import fault_from, is_outage
from .greeting import Greet
from .node import Node
from .server import Address, Server

MAX_HOPS = 5


class Router:
    def __init__(
        self,
        discovery: Discovery,
        greeter_for: Callable[[Server], Greet | None],
        on_breaker: OnBreaker,
    ) -> None:
        self._greeter_for = greeter_for
        self._discovery = discovery
        self._on_breaker = on_breaker
        self._template = discovery.deployment.template
        self._nodes: dict[Address, Node] = {}
        self._closed = False

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        is_fresh = self._discovery.watch()
        if not is_fresh and None in [self._discovery.owner_of(call.key) for call in calls]:
            self._discovery.refresh()
            is_fresh = True
        routes = [(call, self._discovery.owner_of(call.key)) for call in calls]
        for _ in range(MAX_HOPS):
            self._deliver(routes, is_fresh=is_fresh)
            routes = [(call, hop) for call, _ in routes if (hop := self._next_hop(call))]
            if not routes:
                break

    def node_for(self, key: str) -> Node | None:
        """The key's primary, if that is known and has been used."""
        address = self._discovery.owner_of(key)
        return self._nodes.get(address) if address else None

    def address_of(self, key: str) -> Address | None:
        return self._discovery.owner_of(key)

    def primaries(self) -> list[Server]:
        self._discovery.refresh()
        if self._discovery.failure:
            raise fault_from(*self._discovery.failure)
        return [self._template.at(each) for each in sorted(filter(None, self._discovery.primaries))]

    def is_primary(self, server: Server) -> bool:
        return server.address in self._discovery.primaries

    def close(self) -> None:
        self._closed = True
        for node in self._nodes.copy().values():
            node.close()
        self._discovery.close()

    def _deliver(self, routes: Sequence[tuple[Call, Address | None]], *, is_fresh: bool) -> None:
        by_address: dict[Address, list[Call]] = {}
        for call, address in routes:
            if address is None:
                unowned = exceptions.ClusterDownError("no node serves this key's slot")
                call.fail(*self._discovery.failure or (unowned, self._template))
            else:
                by_address.setdefault(address, []).append(call)

        deadline = now() + self._template.timeout
        for number, (address, calls) in enumerate(by_address.items()):
            node = self._node_at(address)
            if number and now() > deadline and calls[0].is_deferrable:
                # Leaving a hold must not take a timeout for each shard. These are retried later.
                for call in calls:
                    call.fail(exceptions.TryAgainError("another shard took too long"), node.server)
                continue
            for call in calls:
                call.done = False
            # An open breaker spares requests the wait for a new map. A background thread needs it.
            was_known_down = node.breaker.is_open() and not calls[0].is_sent_again_soon
            started = now()
            node.exchange(calls)
            if True in [is_outage(call.reply, node.server) for call in calls]:
                # After a timeout, the seeds were asked during the second attempt.
                were_asked = is_fresh or now() > started + self._template.timeout
                seeds_are_down = were_asked and self._discovery.failure is not None
                self._discovery.refresh(address, wait=not (was_known_down or seeds_are_down))

    def _next_hop(self, call: Call) -> Address | None:
        """Where else a finished call has to go."""
        reply, was_asking, call.asking = call.reply, call.asking, False
        if isinstance(reply, exceptions.AskError):
            address = self._discovery.deployment.locate(reply.host, reply.port, call.server)
            if isinstance(reply, exceptions.MovedError):
                self._discovery.note_move(call.key, address)
                return address
            # Until a slot has moved, Redis serves only scripts whose keys are all on one side.
            if call.narrow_to_one_key():
                return call.server.address
            call.asking = call.has_one_key()
            return address if call.asking else None
        if isinstance(reply, exceptions.TryAgainError) and call.narrow_to_one_key():
            return call.server.address
        owner = self._discovery.owner_of(call.key)
        if was_asking or owner == call.server.address:
            return None
        # Under Sentinel, even a good reply may be that of a primary which was just replaced.
        is_void = self._discovery.deployment.needs_watching or is_outage(reply, call.server)
        return owner if is_void else None

    def _should_reconnect(self, address: Address) -> bool:
        """A primary that has been replaced is not worth a second timeout."""
        self._discovery.doubt(address)
        return address in self._discovery.primaries or not self._discovery.deployment.needs_watching

    def _node_at(self, address: Address) -> Node:
        if (node := self._nodes.get(address)) is None:
            for former in self._nodes.copy().keys() - self._discovery.primaries:
                if retired := self._nodes.pop(former, None):
                    retired.close(wait=False)
            should_reconnect = partial(self._should_reconnect, address)
            server = self._template.at(address)
            node = Node(server, self._greeter_for(server), self._on_breaker, should_reconnect)
            node = self._nodes.setdefault(address, node)
            if self._closed:
                node.close()
        return node
