"""Each step of the store as a call of its script, and what the reply means."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from redis import RedisError
from redis.exceptions import AskError

from ..._contender import Contender, Inspection
from ..._runtime.clock import now
from .. import base
from ..base import (
    Answer,
    Busy,
    Failed,
    Granted,
    Place,
    Reclaimed,
    Release,
    Renewal,
    Request,
    needs_release,
)
from . import lua
from .format import FOREIGN, contender_from, deliver_wake_up, entry_of, keys_of, milliseconds
from .grace import grace_argument, grace_left
from .transport.call import Call, CountedCall
from .transport.faults import fault_from
from .transport.greeting import Primary
from .transport.wire import command, pack


class GraceCall(Call):
    """A call whose script is told, in its last argument, of the grace of the server it goes to."""

    late_words = 1

    def command_for(self, primary: Primary) -> bytes:
        return self.start + self.arguments + pack(grace_argument(primary))


class AcquireCall(GraceCall, CountedCall):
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
            milliseconds(base.PLACE_TTL if request.waits_for_grace else 0),
        )

    def needs_replicas(self, reply: object) -> bool:
        return isinstance(reply, int)

    def probe(self) -> Call:
        return ProbeCall(self.key)

    def result(self) -> Answer:
        reply, server, in_doubt = self.reply, self.server.endpoint, self.unanswered > 0
        primary = self.primary
        if type(reply) is int:
            return Granted(reply, self._lease, server, in_doubt, self._ticket, None, primary.name)
        if isinstance(reply, RedisError):
            reply = primary.error if primary.error and "UNGREETED" in str(reply) else reply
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
            primary=primary.name,
            grace=primary.grace if holder == b"grace" else None,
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
    is_sent_again_soon = True

    def __init__(self, renewal: Renewal) -> None:
        request, self.fence, seconds, self._granted_by = renewal
        # With a single key, the script is served also while a cluster moves the key's slot.
        self._set([request.key], entry_of(request), self.fence, milliseconds(seconds))

    def needs_replicas(self, reply: object) -> bool:
        return reply == 1

    def result(self) -> bool | None:
        primary = self.primary
        if self.reply == 0 and self._granted_by not in ("", primary.name):
            return None if primary.error or grace_left(primary) else False
        return None if isinstance(self.reply, RedisError) else bool(self.reply)


class WatchCall(Call):
    """Finds out which primary has a key now.

    It is a write that changes nothing, since a read would succeed on a demoted primary.
    """

    is_sent_again_soon = True

    def __init__(self, key: str) -> None:
        self.key, self.start, self.arguments = key, command("DEL", keys_of(key, "watch")[4]), b""

    def result(self) -> str:
        # The key does not exist, so a node that is handing its slot over answers with ASK.
        is_answered = type(self.reply) in (int, AskError)
        return self.primary.name if is_answered else ""


class ReclaimCall(GraceCall):
    """It waits for no replica, since a new primary often has none yet."""

    script = lua.RECLAIM
    is_sent_again_soon = True

    def __init__(self, renewal: Renewal) -> None:
        request, fence, seconds, _ = renewal
        keys = keys_of(request.key, request.token)
        self._set(keys, entry_of(request), fence, milliseconds(seconds))

    def result(self) -> Reclaimed | Literal[False] | None:
        if isinstance(self.reply, RedisError) or self.primary.error:
            return None
        return Reclaimed(self.primary.name, self.reply == 2) if self.reply else False


class ReleaseCall(GraceCall):
    script = lua.RELEASE
    is_urgent = is_deferrable = True
    has_woken_a_waiter = False

    def __init__(self, release: Release) -> None:
        self._release, request = release, release.request
        keys = keys_of(request.key, request.token)
        self._set(keys, entry_of(request), release.fence, int(release.in_doubt))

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
        holders, waiters = foreign or _contenders(holders), _contenders(waiters)
        return Inspection(holders, waiters, grace_left(self.primary))


class EvictCall(GraceCall):
    script = lua.EVICT

    def __init__(self, key: str, holder_id: str) -> None:
        self._set(keys_of(key, holder_id), holder_id)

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
