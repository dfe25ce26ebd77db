"""`memory://`: the rules of the Redis scripts, inside one process."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._runtime import native
from .._runtime.blocking import unheld
from .._runtime.process import PerProcess
from .._scope import Scope
from . import base
from .base import Busy, Contender, Inspection, Request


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
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._mutex = native.new_reentrant_lock()
        self._entries: dict[str, list[_Entry]] = {}  # by key, in ticket order
        self._last_number = 0

    def acquire(self, request: Request, queue: bool) -> Busy | None:
        with unheld(self._mutex):
            now = self._clock()
            request.standing = True
            entry = self._find(request, now) or self._join(request, now)
            if not entry.fence:
                entry.expires = now + base.PLACE
            entries = self._settle(request.key, now, asking=entry)
            if entry.fence:
                if not entry.claimed:
                    entry.since, entry.expires, entry.claimed = now, now, True
                entry.expires = max(entry.expires, now + request.lease)
                request.fence = entry.fence
                return None

            first_expiry = min(each.expires for each in entries if each.fence)
            waiters = sum(not each.fence for each in entries)
            full = queue and not request.ticket and waiters > request.max_waiters
            holders = []
            if full or not queue:
                holders = [_contender(each, now) for each in entries if each.fence]
                self._leave(request, now)
            else:
                request.ticket = entry.ticket
            recheck = min(base.KEEP_ALIVE, first_expiry - now)
            return Busy(held_elsewhere=False, recheck=recheck, queue_full=full, holders=holders)

    def claim(self, request: Request) -> None:
        """It makes no offers."""

    def renew(self, leases: Sequence[tuple[Request, float]]) -> list[bool | None]:
        renewed: list[bool | None] = []
        with unheld(self._mutex):
            now = self._clock()
            for request, seconds in leases:
                if entry := self._grant(request, now):
                    entry.expires = max(entry.expires, now + seconds)
                renewed.append(entry is not None)
        return renewed

    def release(self, requests: Sequence[Request]) -> list[bool | None]:
        found: list[bool | None] = []
        with unheld(self._mutex):
            now = self._clock()
            for request in requests:
                found.append(self._grant(request, now) is not None)
                self._leave(request, now)
        return found

    def inspect(self, key: str) -> Inspection:
        with unheld(self._mutex):
            now = self._clock()
            entries = sorted(self._live(key, now), key=lambda entry: entry.fence)
            return Inspection(
                holders=[_contender(entry, now) for entry in entries if entry.fence],
                waiters=[_contender(entry, now) for entry in entries if not entry.fence],
            )

    def evict(self, key: str, holder_id: str) -> bool:
        with unheld(self._mutex):
            now = self._clock()
            for entry in self._live(key, now):
                if entry.fence and entry.request.token == holder_id:
                    self._entries[key].remove(entry)
                    self._settle(key, now)
                    return True
            return False

    def primaries(self) -> Sequence[object]:
        return ()

    def twin(self) -> "MemoryStore":
        return self

    def close(self) -> None:
        """There is nothing to end, and other locks may share this store."""

    def _live(self, key: str, now: float) -> list[_Entry]:
        return [entry for entry in self._entries.get(key, ()) if entry.expires >= now]

    def _find(self, request: Request, now: float) -> _Entry | None:
        for entry in self._live(request.key, now):
            if entry.request is request:
                return entry
        return None

    def _grant(self, request: Request, now: float) -> _Entry | None:
        entry = self._find(request, now)
        return entry if entry and entry.claimed and entry.fence == request.fence else None

    def _join(self, request: Request, now: float) -> _Entry:
        ticket = request.ticket or self._next_number()
        entry = _Entry(request, ticket, since=now, expires=now + base.PLACE)
        entries = [*self._live(request.key, now), entry]
        self._entries[request.key] = sorted(entries, key=lambda each: each.ticket)
        return entry

    def _leave(self, request: Request, now: float) -> None:
        others = [e for e in self._live(request.key, now) if e.request is not request]
        self._entries[request.key] = others
        self._settle(request.key, now)
        request.standing = False

    def _settle(self, key: str, now: float, asking: _Entry | None = None) -> list[_Entry]:
        """Reserve the lock for each waiter that conflicts with no holder and no earlier waiter."""
        entries = self._entries[key] = self._live(key, now)
        if not entries:
            del self._entries[key]
        ahead: set[Scope] = {entry.request.scope for entry in entries if entry.fence}
        for entry in entries:
            scope = entry.request.scope
            if not entry.fence and not any(map(scope.conflicts_with, ahead)):
                entry.since, entry.fence = now, self._next_number()
                if entry is not asking:
                    entry.request.wake()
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
