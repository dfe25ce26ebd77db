"""`memory://`: the rules of the Redis scripts, inside one process."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from .._contender import Contender, Inspection
from .._runtime import clock, native
from .._runtime.mutex import not_reentrant
from .._runtime.process import PerProcess
from .._scope import Scope
from . import base
from .base import Busy, Granted, Offer, Release, Renewal, Request
from .waiters import wake


@dataclass(slots=True, eq=False)
class _Entry:
    """A place in the queue, which becomes a reservation with its fence, then a claimed lease."""

    request: Request
    ticket: int
    since: float
    expires: float
    fence: int = 0
    claimed: bool = False


class MemoryStore:
    longest_grant = inf

    def __init__(self, clock: Callable[[], float] = clock.now) -> None:
        self._clock = clock
        self._mutex, self._is_in_use = native.new_reentrant_lock(), False
        self._entries: dict[str, list[_Entry]] = {}  # by key, in ticket order
        self._last_number = 0

    @not_reentrant
    def acquire(
        self, request: Request, queue: bool, previous: Granted | Busy | None
    ) -> Granted | Busy:
        now, ticket = self._clock(), previous.ticket if previous else 0
        entry = self._find(request, now) or self._join(request, ticket, now)
        if not entry.fence:
            entry.expires = now + base.PLACE_TTL
        entries = self._settle(request.key, now, asking=entry)
        if entry.fence:
            if not entry.claimed:
                entry.since, entry.expires, entry.claimed = now, now, True
            entry.expires = max(entry.expires, now + request.lease)
            return Granted(entry.fence, request.lease, ticket=ticket)

        first_expiry = min([each.expires for each in entries if each.fence])
        recheck = min(base.KEEP_ALIVE, first_expiry - now)
        waiting = sum([not each.fence for each in entries])
        is_full = queue and not ticket and waiting > request.max_waiters
        holders = [_contender(each, now) for each in entries if each.fence]
        if queue and not is_full:
            return Busy(is_queued=True, recheck=recheck, holders=holders, ticket=entry.ticket)
        self._leave(request, now)
        return Busy(False, recheck, queue_full=is_full, holders=holders, ticket=ticket)

    def claim(self, request: Request, queued: Busy, offer: Offer) -> None:
        """Its wake-ups carry no offer, as an acquire costs no round trip here."""

    @not_reentrant
    def renew(self, renewals: Sequence[Renewal]) -> list[bool | None]:
        now, renewed = self._clock(), list[bool | None]()
        for request, fence, seconds, _ in renewals:
            if entry := self._grant(request, fence, now):
                entry.expires = max(entry.expires, now + seconds)
            renewed.append(entry is not None)
        return renewed

    @not_reentrant
    def release(self, releases: Sequence[Release]) -> list[bool | None]:
        now, found = self._clock(), list[bool | None]()
        for release in releases:
            request, fence = release.request, release.fence
            found.append(self._grant(request, fence, now) is not None)
            self._leave(request, now)
        return found

    @not_reentrant
    def inspect(self, key: str) -> Inspection:
        now = self._clock()
        entries = sorted(self._live(key, now), key=lambda entry: entry.fence)
        return Inspection(
            holders=[_contender(entry, now) for entry in entries if entry.fence],
            waiters=[_contender(entry, now) for entry in entries if not entry.fence],
        )

    @not_reentrant
    def evict(self, key: str, holder_id: str) -> bool:
        now = self._clock()
        for entry in self._live(key, now):
            if entry.fence and entry.request.token == holder_id:
                self._leave(entry.request, now)
                return True
        return False

    def primaries(self) -> Sequence[object]:
        return ()

    def close(self) -> None:
        """There is nothing to end, and other locks may share this store."""

    def _live(self, key: str, now: float) -> list[_Entry]:
        return [entry for entry in self._entries.get(key, ()) if entry.expires >= now]

    def _find(self, request: Request, now: float) -> _Entry | None:
        for entry in self._live(request.key, now):
            if entry.request.token == request.token:
                return entry
        return None

    def _grant(self, request: Request, fence: int, now: float) -> _Entry | None:
        entry = self._find(request, now)
        return entry if entry and entry.claimed and entry.fence == fence else None

    def _join(self, request: Request, ticket: int, now: float) -> _Entry:
        entry = _Entry(request, ticket or self._next_number(), now, now + base.PLACE_TTL)
        entries = [*self._live(request.key, now), entry]
        self._entries[request.key] = sorted(entries, key=lambda each: each.ticket)
        return entry

    def _leave(self, request: Request, now: float) -> None:
        live = self._live(request.key, now)
        self._entries[request.key] = [e for e in live if e.request.token != request.token]
        self._settle(request.key, now)

    def _settle(self, key: str, now: float, asking: _Entry | None = None) -> list[_Entry]:
        """Reserve the lock for each waiter that conflicts with no holder and no earlier waiter."""
        entries = self._entries[key] = self._live(key, now)
        if not entries:
            del self._entries[key]
        ahead: set[Scope] = {entry.request.scope for entry in entries if entry.fence}
        room = base.MAX_HOLDERS - sum([entry.fence > 0 for entry in entries])
        for entry in entries:
            scope = entry.request.scope
            if room > 0 and not entry.fence and not any(map(scope.conflicts_with, ahead)):
                room -= 1
                entry.since, entry.fence = now, self._next_number()
                if entry is not asking:
                    wake(entry.request.token)
            ahead.add(scope)
        return entries

    def _next_number(self) -> int:
        self._last_number = max(self._last_number + 1, time.time_ns() // 1000)
        return self._last_number


def _contender(entry: _Entry, now: float) -> Contender:
    return entry.request.describe(now - entry.since, entry.expires - now if entry.fence else None)


_stores: PerProcess[dict[str, MemoryStore]] = PerProcess(dict)


def memory_store(name: str) -> MemoryStore:
    return _stores.get().setdefault(name, MemoryStore())
