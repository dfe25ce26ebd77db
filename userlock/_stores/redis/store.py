"""The store on one server, a Sentinel service or a cluster."""

import time
from collections.abc import Sequence
from math import inf
from typing import Literal

from ..._contender import Inspection
from ..._runtime.clock import now
from ..base import POLL, Answer, Busy, Failed, Granted, Offer, Reclaimed, Release, Renewal, Request
from .calls import (
    AcquireCall,
    EvictCall,
    InspectCall,
    ReclaimCall,
    ReleaseCall,
    RenewCall,
    WatchCall,
)
from .claims import send_claim
from .keep_alives import KeepAlives, interval
from .transport.faults import is_outage
from .transport.node import Node
from .transport.router import Router
from .transport.server import Server


class RedisStore:
    longest_grant = inf

    def __init__(self, servers: Node | Router, client_name: str, timeout: float) -> None:
        self._servers = servers
        self._keep_alives = KeepAlives(servers, client_name, timeout)
        self._subscriber = self._keep_alives.subscriber

    def acquire(self, request: Request, queue: bool, previous: Granted | Busy | None) -> Answer:
        call = AcquireCall(request, queue, previous)
        if kept := previous and self._keep_alives.places.get(request.token):
            kept.is_asking, call.is_urgent = True, kept.has_offer
            failed, kept.failed = kept.failed, None
            # Its keep-alive has only just used up both attempts, so the policy is asked at once.
            if (
                failed
                and now() < failed.failed_at + POLL
                and is_outage(failed.reply, failed.server)
            ):
                call.fail(failed.reply, failed.server)
        if not call.done:
            self._servers.exchange([call])
        if type(answer := call.result()) is Granted:
            return answer
        if isinstance(answer, Busy) and answer.is_queued:
            self._subscriber.expect(call.server)
            if answer.grace is not None:  # nobody announces its end, so the waiter asks for itself
                return answer._replace(recheck=min(answer.recheck, interval()))
            return self._keep_alives.keep(request, answer)
        if kept and isinstance(answer, Failed):
            return answer._replace(held_elsewhere=kept.held_elsewhere)
        return answer

    def claim(self, request: Request, queued: Busy, offer: Offer) -> Granted | None:
        if queued.grace is not None:  # only a process that knows no grace can have made this offer
            return None
        if kept := self._keep_alives.places.get(request.token):
            kept.is_asking = kept.has_offer = True
            queued = queued._replace(place=kept.place) if kept.place else queued
        node = self._servers.node_for(request.key)
        # The offer is void if its primary has been replaced, and no replica has confirmed it.
        if node is None or node.server.endpoint != queued.server or node.server.replicas:
            return None
        return send_claim(node.multiplexers.for_caller(), request, queued, offer)

    def renew(self, renewals: Sequence[Renewal]) -> list[bool | None]:
        calls = [*map(RenewCall, renewals)]
        self._servers.exchange(calls)
        return [*map(RenewCall.result, calls)]

    def watch(self, keys: Sequence[str]) -> list[str]:
        addresses = [*map(self._servers.address_of, keys)]
        a_key_at = dict(zip(addresses, keys, strict=True))
        calls = {address: WatchCall(key) for address, key in a_key_at.items()}
        self._servers.exchange([*calls.values()])
        found = {address: call.result() for address, call in calls.items()}
        return [found[address] for address in addresses]

    def reclaim(self, renewals: Sequence[Renewal]) -> list[Reclaimed | Literal[False] | None]:
        calls = [*map(ReclaimCall, renewals)]
        self._servers.exchange(calls)
        return [*map(ReclaimCall.result, calls)]

    def release(self, releases: Sequence[Release]) -> list[bool | None]:
        calls = [*map(ReleaseCall, releases)]
        self._servers.exchange(calls)
        found = [*map(ReleaseCall.result, calls)]
        if True in [call.has_woken_a_waiter for call in calls]:
            time.sleep(0)  # the next holder is in this process, so let that thread run first
        return found

    def inspect(self, key: str) -> Inspection:
        call = InspectCall(key)
        self._servers.exchange([call])
        return call.result()

    def evict(self, key: str, holder_id: str) -> bool:
        call = EvictCall(key, holder_id)
        self._servers.exchange([call])
        return call.result()

    def primaries(self) -> list[Server]:
        return self._servers.primaries()

    def close(self) -> None:
        self._keep_alives.close()
        self._servers.close()
