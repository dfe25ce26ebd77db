"""Takes each call to the primary that has its key, through failovers and slot migrations."""

from collections.abc import Callable, Sequence
from time import monotonic

from redis import exceptions

from ..base import OnBreaker
from .calls import Call, Claim, Release
from .faults import fault_from, is_outage
from .node import Node
from .scout import Scout
from .server import Address, Server

MAX_HOPS = 5


class Router:
    """A twin has nodes of its own, and shares the scout of the router that it was made from."""

    def __init__(self, scout: Scout, on_breaker: OnBreaker, *, is_twin: bool = False) -> None:
        self._scout = scout
        self._on_breaker = on_breaker
        self._is_twin = is_twin
        self._template = scout.deployment.template
        self._nodes: dict[Address, Node] = {}
        self._closed = False

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        has_news = self._scout.keep_watch()
        if not has_news and None in [self._scout.owner_of(call.key) for call in calls]:
            self._scout.look()
            has_news = True
        trips = [(call, self._scout.owner_of(call.key)) for call in calls]
        for _ in range(MAX_HOPS):
            self._deliver(trips, seeds_are_down=has_news and self._scout.failure is not None)
            trips = [(call, onward) for call, _ in trips if (onward := self._onward(call))]
            if not trips:
                break

    def post(self, claim: Claim) -> Callable[[], bool] | None:
        address = self._scout.owner_of(claim.key)
        node = self._nodes.get(address) if address else None
        # The offer may be that of a primary which has been replaced since.
        return node.post(claim) if node and node.server.place == claim.shard else None

    def primaries(self) -> list[Server]:
        self._scout.look()
        if self._scout.failure:
            raise fault_from(*self._scout.failure)
        return [self._template.at(each) for each in sorted(filter(None, self._scout.primaries))]

    def is_primary(self, server: Server) -> bool:
        return server.address in self._scout.primaries

    def twin(self) -> "Router":
        return Router(self._scout, self._on_breaker, is_twin=True)

    def close(self) -> None:
        self._closed = True
        for node in self._nodes.copy().values():
            node.close()
        if not self._is_twin:
            self._scout.close()

    def _deliver(
        self, trips: Sequence[tuple[Call, Address | None]], *, seeds_are_down: bool
    ) -> None:
        by_address: dict[Address, list[Call]] = {}
        for call, address in trips:
            if address is None:
                unowned = exceptions.ClusterDownError("no node serves this key's slot")
                call.finish(*self._scout.failure or (unowned, self._template))
            else:
                by_address.setdefault(address, []).append(call)

        deadline = monotonic() + self._template.timeout
        for number, (address, calls) in enumerate(by_address.items()):
            node = self._node_at(address)
            if number and monotonic() > deadline and isinstance(calls[0], Release):
                # The block must end. Its keeper tries again.
                for call in calls:
                    call.finish(
                        exceptions.TryAgainError("another shard took too long"), node.server
                    )
                continue
            for call in calls:
                call.done = False
            was_known_down = node.breaker.is_open()
            node.exchange(calls)
            if True in [is_outage(call.reply, node.server) for call in calls]:
                self._scout.look(address, in_a_hurry=was_known_down or seeds_are_down)

    def _onward(self, call: Call) -> Address | None:
        """Where else a finished call has to go."""
        reply, was_asking, call.asking = call.reply, call.asking, False
        if isinstance(reply, exceptions.AskError):
            address = self._scout.deployment.locate(reply.host, reply.port, call.server)
            if isinstance(reply, exceptions.MovedError):
                self._scout.note_move(call.key, address)
                return address
            # Until a slot has moved, Redis serves only scripts whose keys are all on one side.
            if call.narrow_to_one_key():
                return call.server.address
            call.asking = call.has_one_key()
            return address if call.asking else None
        if isinstance(reply, exceptions.TryAgainError) and call.narrow_to_one_key():
            return call.server.address
        owner = self._scout.owner_of(call.key)
        if was_asking or owner == call.server.address:
            return None
        # Under Sentinel, even a good reply may be that of a primary which was just replaced.
        is_void = self._scout.deployment.needs_watching or is_outage(reply, call.server)
        return owner if is_void else None

    def _node_at(self, address: Address) -> Node:
        if (node := self._nodes.get(address)) is None:
            for former in self._nodes.copy().keys() - self._scout.primaries:
                if retired := self._nodes.pop(former, None):
                    retired.breaker.forget()
                    retired.close(wait=False)
            node = self._nodes.setdefault(
                address, Node(self._template.at(address), self._on_breaker)
            )
            if self._closed:
                node.close()
        return node
