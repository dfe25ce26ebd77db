"""Each step of the store as a call of its script, and what the reply means."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from redis import RedisError

from ..._contender import Contender, Inspection
from ..._runtime.clock import now
from .. import base
from ..base import Answer, Busy, Failed, Granted, Place, Release, Renewal, Request, needs_release
from . import lua
from .format import FOREIGN, contender_from, deliver_wake_up, entry_of, keys_of, milliseconds
from .transport.call import Call, CountedCall
from .transport.faults import fault_from

TOMBSTONE_MS = 30_000


class AcquireCall(CountedCall):
    script = lua.ACQUIRE

    def __init__(self, request: Request, queue: bool, previous: Granted | Busy | None) -> None:
        self.is_newcomer = previous is None or not needs_release(previous)
        self._lease = request.lease
        self._ticket = previous.ticket if previous else 0
        self._asked_at = now()
        self._set(
            keys_of(request.key, request.token),
            entry_of(request),
            milliseconds(request.lease),
            milliseconds(base.PLACE_TTL if queue else 0),
            request.max_waiters,
            self._ticket,
        )

    def needs_replicas(self, reply: object) -> bool:
        return isinstance(reply, int)

    def probe(self) -> Call:
        return ProbeCall(self.key)

    def result(self) -> Answer:
        reply, server, in_doubt = self.reply, self.server.endpoint, self.unanswered > 0
        if type(reply) is int:
            return Granted(reply, self._lease, server, in_doubt, self._ticket)
        if isinstance(reply, RedisError):
            return Failed(fault_from(reply, self.server), server, in_doubt)

        outcome, ticket, holder, first_expiry_ms, server_us, *described = reply
        is_queued = outcome == b"queued"
        # Nobody announces a foreign release, or the expiry of a dead holder.
        recheck = base.POLL if holder == b"foreign" else first_expiry_ms / 1000
        return Busy(
            is_queued,
            recheck=recheck,
            held_elsewhere=holder != b"here",
            queue_full=outcome == b"full",
            holders=[FOREIGN] if holder == b"foreign" else _contenders(*described),
            server=server,
            in_doubt=in_doubt,
            ticket=int(ticket) if is_queued else self._ticket,
            place=Place(self._asked_at, server_us) if is_queued else None,
        )


class KeptPlaces(NamedTuple):
    place: Place
    recheck: float  # the seconds until a holder or a place that may be in their way expires
    is_blocked: bool  # until then, only a release can pass the lock on
    held_elsewhere: bool
    gone: set[int]  # the numbers of the requests that have no place


class KeepAliveCall(Call):
    """For any number of this process's requests that wait for one key."""

    script = lua.KEEP_ALIVE

    def __init__(self, requests: Sequence[Request]) -> None:
        self._asked_at = now()
        keys = keys_of(requests[0].key, token="")[:3]
        self._set(keys, milliseconds(base.PLACE_TTL), *map(entry_of, requests))

    def result(self) -> KeptPlaces | None:
        if isinstance(self.reply, RedisError):
            return None
        server_us, recheck_ms, is_blocked, held_elsewhere, *gone = self.reply
        place = Place(self._asked_at, server_us)
        return KeptPlaces(
            place, recheck_ms / 1000, bool(is_blocked), bool(held_elsewhere), set(gone)
        )


class RenewCall(Call):
    """A renewal of a reservation claims the reservation, and makes it a lease."""

    script = lua.RENEW

    def __init__(self, renewal: Renewal) -> None:
        request, self.fence, seconds = renewal
        # With a single key, the script is served also while a cluster moves the key's slot.
        self._set([request.key], entry_of(request), self.fence, milliseconds(seconds))

    def needs_replicas(self, reply: object) -> bool:
        return reply == 1

    def result(self) -> bool | None:
        return None if isinstance(self.reply, RedisError) else bool(self.reply)


class ReleaseCall(Call):
    script = lua.RELEASE
    is_urgent = is_deferrable = True
    has_woken_a_waiter = False

    def __init__(self, release: Release) -> None:
        self._release, request = release, release.request
        tombstone_ms = TOMBSTONE_MS if release.in_doubt else 0
        keys = keys_of(request.key, request.token)
        self._set(keys, entry_of(request), release.fence, tombstone_ms)

    def narrow_to_one_key(self) -> bool:
        release = self._release
        if self.has_one_key() or release.in_doubt or not release.fence:
            return False
        self._set([self.key], entry_of(release.request), release.fence, 0)
        return True

    def result(self) -> bool | None:
        found = self.reply
        if type(found) is list:
            found, wake_ups = found
            for each in wake_ups:
                deliver_wake_up(each)
            self.has_woken_a_waiter = True
        elif type(found) is not int:
            return None
        # A resent release finds nothing if its first copy did the work. After a restart or a
        # failover, that copy is no explanation: the lock was forgotten.
        return found == 1 or self.resent


class InspectCall(Call):
    script = lua.INSPECT

    def __init__(self, key: str) -> None:
        self._set(keys_of(key, token=""))

    def result(self) -> Inspection:
        if isinstance(self.reply, RedisError):
            raise fault_from(self.reply, self.server)
        holders, waiters, *foreign_ms = self.reply
        foreign = [replace(FOREIGN, time_left=ms / 1000 if ms >= 0 else None) for ms in foreign_ms]
        return Inspection(foreign or _contenders(holders), _contenders(waiters))


class EvictCall(Call):
    script = lua.EVICT

    def __init__(self, key: str, holder_id: str) -> None:
        self._set(keys_of(key, token=""), holder_id)

    def result(self) -> bool:
        if isinstance(self.reply, RedisError):
            raise fault_from(self.reply, self.server)
        return bool(self.reply)


class ProbeCall(Call):
    """Fails wherever a grant of `key` would."""

    script = lua.PROBE

    def __init__(self, key: str) -> None:
        self._set(keys_of(key, "probe"))

    def needs_replicas(self, reply: object) -> bool:
        return True


def _contenders(described: Sequence[Any] = ()) -> list[Contender]:
    return [contender_from(*each) for each in described]
