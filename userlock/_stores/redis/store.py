"""The store's steps as calls of the Lua scripts."""

from collections.abc import Sequence
from math import ceil
from typing import Any

from redis import RedisError

from .. import base
from ..base import Busy, Inspection, Request
from . import lua
from .breaker import Breaker
from .faults import fault_from
from .line import Lines
from .link import Call
from .record import FOREIGN, contender_from, entry_of, keys_of
from .server import Server
from .wakeups import Wakeups

TOMBSTONE_MS = 30_000


class RedisStore:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._lines = Lines(server)
        self._wakeups = Wakeups(server)
        self._breaker = Breaker(server)

    def acquire(self, request: Request, *, queue: bool) -> Busy | None:
        if not request.standing:  # one with a place must be able to keep it
            self._breaker.refuse_if_open()
        place_ms = _ms(base.PLACE) if queue else 0
        call = _call(
            lua.ACQUIRE, request, _ms(request.lease), place_ms, request.max_waiters, request.ticket
        )
        # Assume the worst until the reply is recorded, in case the caller is killed before that.
        was_in_doubt, request.in_doubt = request.in_doubt, True
        self._lines.exchange([call])
        fault = fault_from(call.reply, self._server) if isinstance(call.reply, RedisError) else None
        request.standing = request.standing or fault is None
        request.in_doubt = was_in_doubt or call.unanswered > 0

        self._breaker.record(request.key, fault)
        if fault is not None:
            raise fault
        if isinstance(call.reply, list):
            return self._busy(request, call.reply)
        request.fence = int(call.reply)
        return None

    def renew(self, leases: Sequence[tuple[Request, float]]) -> list[bool | None]:
        calls = [_call(lua.RENEW, each, each.fence, _ms(seconds)) for each, seconds in leases]
        self._lines.exchange(calls)
        return [None if isinstance(c.reply, RedisError) else bool(c.reply) for c in calls]

    def release(self, requests: Sequence[Request]) -> list[bool | None]:
        calls = [
            _call(lua.RELEASE, each, each.fence, TOMBSTONE_MS if each.in_doubt else 0)
            for each in requests
        ]
        self._lines.exchange(calls)
        found: list[bool | None] = []
        for request, call in zip(requests, calls, strict=True):
            if isinstance(call.reply, RedisError):
                found.append(None)
            else:
                request.standing = request.in_doubt = False
                # A resent release finds nothing if its first copy did the work.
                found.append(bool(call.reply or call.unanswered))
        return found

    def inspect(self, key: str) -> Inspection:
        call = Call(lua.INSPECT, keys_of(key, token=""))
        self._lines.exchange([call])
        if isinstance(call.reply, RedisError):
            raise fault_from(call.reply, self._server)
        foreign, holders, waiters = call.reply
        return Inspection(
            holders=[FOREIGN] if foreign else [contender_from(*each) for each in holders],
            waiters=[contender_from(*each) for each in waiters],
        )

    def twin(self) -> "RedisStore":
        return RedisStore(self._server)

    def close(self) -> None:
        self._wakeups.close()
        self._breaker.close()
        self._lines.close()

    def _busy(self, request: Request, reply: list[Any]) -> Busy:
        outcome, ticket, holder, first_expiry_ms = reply
        request.standing = outcome == b"queued"
        if request.standing:
            request.ticket = int(ticket)
        # Nobody announces a foreign release, or the expiry of a dead holder.
        recheck = base.POLL if holder == b"foreign" else first_expiry_ms / 1000
        return Busy(
            held_elsewhere=holder != b"here",
            recheck=min(recheck, base.KEEP_ALIVE),
            will_wake=request.standing and self._wakeups.expect(),
            queue_full=outcome == b"full",
        )


def _call(script: lua.Script, request: Request, *arguments: int) -> Call:
    return Call(script, keys_of(request.key, request.token), entry_of(request), *arguments)


def _ms(seconds: float) -> int:
    return ceil(seconds * 1000)
