"""The store on one server, a Sentinel service or a cluster."""

from collections.abc import Sequence

from ..base import Busy, Inspection, Request
from .calls import Acquire, Evict, Inspect, Release, Renew
from .node import Node
from .router import Router
from .server import Server
from .wakeups import Wakeups


class RedisStore:
    def __init__(self, servers: Node | Router) -> None:
        self._servers = servers
        self._wakeups = Wakeups(servers.is_primary)

    def acquire(self, request: Request, *, queue: bool) -> Busy | None:
        call = Acquire(request, queue=queue)
        self._servers.exchange([call])
        request.shard = call.server.place
        busy = call.result()
        if busy and request.standing:
            return busy._replace(will_wake=self._wakeups.expect(call.server))
        return busy

    def renew(self, leases: Sequence[tuple[Request, float]]) -> list[bool | None]:
        calls = [Renew(request, seconds) for request, seconds in leases]
        self._servers.exchange(calls)
        return [call.result() for call in calls]

    def release(self, requests: Sequence[Request]) -> list[bool | None]:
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
        return RedisStore(self._servers.twin())

    def close(self) -> None:
        self._wakeups.close()
        self._servers.close()
