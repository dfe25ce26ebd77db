"""Each step of the store as a call of its script, and what the reply means."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from redis import RedisError

from ..._contender import Contender, Inspection
from ..._runtime.clock import now
from .. import base
from ..base import Answer, Busy, Failed, Granted, Place, Release, Renewal, Request, needs_release
from . import lua
from .faults import fault_from
from .format import FOREIGN, contender_from, deliver_wake_up, keys_of
from .server import Server
from .wire import entry_of, keys_and_entry, milliseconds, number, opening, pack, terms

TOMBSTONE_MS = 30_000

_ZERO = pack(0)


class Call:
    """One run of a script, on its way to a server and back. Every script is safe to send twice."""

    script: ClassVar[lua.Script]
    key: str
    words: int  # in `arguments`: the number of keys, the keys, and the rest
    arguments: bytes
    start: bytes  # what goes before them

    server: Server  # the one that gave the reply, or failed to
    reply: Any = None  # or the RedisError that took its place
    done = False
    unanswered = 0  # copies that were sent, and may have run or may yet
    run_id = ""  # of the server process that got the first unanswered copy
    resent = False  # the last copy went to that same process
    asking = False  # it follows a cluster's ASK
    lacked_script = False  # it has had a NOSCRIPT
    met_proxy_error = False
    is_urgent = False  # its user's hand-over waits for it
    caller: Any = None  # the multiplexer's record of who waits for it
    failed_at = 0.0  # the same for all the calls of a round trip

    def fail(self, error: RedisError, server: Server, moment: float = 0.0) -> None:
        self.reply, self.server, self.failed_at, self.done = error, server, moment, True

    def send_source(self) -> None:
        self.start = opening(self.script, self.words, with_source=True)

    def needs_replicas(self, reply: object) -> bool:
        """Whether `reply` promises the lock, and so counts only once the replicas have it."""
        return False

    def has_one_key(self) -> bool:
        return self.arguments.startswith(pack(1))

    def narrow_to_one_key(self) -> bool:
        """Do without the helper keys from now on, if that is possible and new."""
        return False

    def _set(self, keys: Sequence[str], *arguments: str | int) -> None:
        self.key = keys[0]
        self.words = 1 + len(keys) + len(arguments)
        self.arguments = pack(len(keys), *keys, *arguments)
        self.start = opening(self.script, self.words)


class AcquireCall(Call):
    script, words = lua.ACQUIRE, 11
    start = opening(script, words)

    def __init__(self, request: Request, queue: bool, previous: Granted | Busy | None) -> None:
        self.key = request.key
        self.is_newcomer = previous is None or not needs_release(previous)
        self._lease = request.lease
        self._ticket = previous.ticket if previous else 0
        self._asked_at = now()
        self.arguments = (
            keys_and_entry(request)
            + terms(request.lease, base.PLACE_TTL if queue else 0, request.max_waiters)
            + (number(self._ticket) if self._ticket else _ZERO)
        )

    def needs_replicas(self, reply: object) -> bool:
        return isinstance(reply, int)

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
    recheck: float  # the seconds until one that may be in their way expires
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
    script, words = lua.RENEW, 5
    start = opening(script, words)

    def __init__(self, renewal: Renewal) -> None:
        request, fence, seconds = renewal
        self.key, self.fence = request.key, fence
        # With a single key, it is served also while a cluster moves the key's slot.
        self.arguments = pack(1, self.key, entry_of(request), fence, milliseconds(seconds))

    def needs_replicas(self, reply: object) -> bool:
        return reply == 1

    def result(self) -> bool | None:
        return None if isinstance(self.reply, RedisError) else bool(self.reply)


class ClaimCall(Call):
    """A renewal of a reservation makes it a lease. It reuses what its acquires have packed."""

    script, words = lua.RENEW, 9
    start = opening(script, words)

    def __init__(self, request: Request, fence: int) -> None:
        self.key = request.key
        self.arguments = (
            keys_and_entry(request) + number(fence) + number(milliseconds(request.lease))
        )


class ReleaseCall(Call):
    script, words, is_urgent = lua.RELEASE, 9, True
    start = opening(script, words)

    def __init__(self, release: Release) -> None:
        self._release, self.key = release, release.request.key
        tombstone = number(TOMBSTONE_MS) if release.in_doubt else _ZERO
        self.arguments = keys_and_entry(release.request) + number(release.fence) + tombstone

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
