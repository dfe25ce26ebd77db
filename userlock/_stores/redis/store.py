"""The store on one server, a Sentinel service or a cluster."""

import time
from collections.abc import Sequence
from time import monotonic

from .. import base
from ..base import Busy, Inspection, Request, margin
from .calls import Acquire, Claim, Evict, Inspect, Release, Renew
from .node import Node
from .router import Router
from .server import Server
from .wakeups import Wakeups
from .wire import milliseconds

SHORTEST_RESERVATION = 1.0


class RedisStore:
    def __init__(self, servers: Node | Router, *, needs_replicas: bool) -> None:
        self._needs_replicas = needs_replicas
        self._servers = servers
        self._wakeups = Wakeups(servers.is_primary)

    def acquire(self, request: Request, queue: bool) -> Busy | None:
        call = Acquire(request, queue)
        self._servers.exchange([call])
        request.shard = call.server.place
        busy = call.result()
        if busy and request.standing:
            return busy._replace(will_wake=self._wakeups.expect(call.server))
        return busy

    def claim(self, request: Request) -> float | None:
        offer, request.offer, asked_at = request.offer, None, monotonic()
        if offer is None or request.place is None or request.in_doubt or self._needs_replicas:
            return None
        (fence, ends_ms), (kept_at, kept_us) = offer, request.place
        # A wake-up can be late, and tell of a reservation that has ended since. The present one
        # was made after the place was last kept, and ends when that place would have.
        is_present = fence >= kept_us and ends_ms == kept_us // 1000 + milliseconds(base.PLACE)
        left = kept_at + base.PLACE - margin(base.PLACE) - asked_at
        if not is_present or left < SHORTEST_RESERVATION:
            return None
        request.fence, request.place = fence, None
        if (has_succeeded := self._servers.post(Claim(request))) is None:
            return None
        request.claim = (asked_at, has_succeeded)
        return min(left, request.lease)

    def renew(self, leases: Sequence[tuple[Request, float]]) -> list[bool | None]:
        calls = [Renew(request, seconds) for request, seconds in leases]
        self._servers.exchange(calls)
        return [call.result() for call in calls]

    def release(self, requests: Sequence[Request]) -> list[bool | None]:
        if len(requests) == 1:  # as at the end of nearly every block
            call = Release(requests[0])
            self._servers.exchange([call])
            found = call.result()
            if type(call.reply) is list:
                time.sleep(0)  # the next holder is in this process, and others wait for it
            return [found]
        calls = [Release(request) for request in requests]
        self._servers.exchange(calls)
        return [call.result() for call in calls]

    def inspect(self, key: str) -> Inspection:
        call = Inspect(key)
        self._servers.exchange([call])
        return call.result()

    def evict(self, key: str, holder_id: str) -> bool:
        call = Evict(key, holder_id)
        self._servers.exchange([call])
        return call.result()

    def primaries(self) -> list[Server]:
        return self._servers.primaries()

    def twin(self) -> "RedisStore":
        return RedisStore(self._servers.twin(), needs_replicas=self._needs_replicas)

    def close(self) -> None:
        self._wakeups.close()
        self._servers.close()
