"""Each step of the store as a call of its script, and what the reply means."""

from collections.abc import Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, ClassVar

from redis import RedisError

from .. import base
from ..base import Busy, Contender, Inspection, Request
from . import lua
from .faults import fault_from
from .record import FOREIGN, contender_from, keys_of, pass_on
from .server import Server
from .wire import entry_of, keys_and_entry, milliseconds, number, opening, pack, terms

TOMBSTONE_MS = 30_000

_ZERO = pack(0)


class Call:
    """One run of a script. Every script is safe to send twice."""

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

    def finish(self, reply: object, server: Server) -> None:
        self.reply = reply
        self.server = server
        self.done = True

    def send_source(self) -> None:
        self.start = opening(self.script, self.words, with_source=True)

    def promises(self, reply: object) -> bool:
        """Whether `reply` is a promise, which counts only once the replicas have it."""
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


class Acquire(Call):
    script, words = lua.ACQUIRE, 11
    start = opening(script, words)

    def __init__(self, request: Request, queue: bool) -> None:
        self.request = request
        self.key = request.key
        self._asked_at = monotonic()
        request.parts = request.parts or keys_and_entry(request)
        self.arguments = (
            request.parts
            + terms(request.lease, base.PLACE if queue else 0, request.max_waiters)
            + (number(request.ticket) if request.ticket else _ZERO)
        )
        request.place = None
        # Assume the worst until the reply is recorded, in case the caller is killed before that.
        self._was_in_doubt, request.in_doubt = request.in_doubt, True

    def promises(self, reply: object) -> bool:
        return isinstance(reply, int)

    def result(self) -> Busy | None:
        request, reply = self.request, self.reply
        if type(reply) is int:
            request.standing, request.fence = True, reply
            request.in_doubt = self._was_in_doubt or self.unanswered > 0
            return None
        request.standing = request.standing or not isinstance(reply, RedisError)
        request.in_doubt = self._was_in_doubt or self.unanswered > 0
        if isinstance(reply, RedisError):
            raise fault_from(reply, self.server)

        outcome, ticket, holder, first_expiry_ms, server_us, *described = reply
        request.standing = outcome == b"queued"
        if request.standing:
            request.ticket, request.place = int(ticket), (self._asked_at, server_us)
        # Nobody announces a foreign release, or the expiry of a dead holder.
        recheck = base.POLL if holder == b"foreign" else first_expiry_ms / 1000
        return Busy(
            held_elsewhere=holder != b"here",
            recheck=min(recheck, _until_next_keep_alive()),
            will_wake=False,
            queue_full=outcome == b"full",
            holders=[FOREIGN] if holder == b"foreign" else _contenders(*described),
        )


class Renew(Call):
    script, words = lua.RENEW, 5
    start = opening(script, words)

    def __init__(self, request: Request, seconds: float) -> None:
        self.key = request.key
        # With a single key, it is served also while a cluster moves the key's slot.
        self.arguments = pack(1, self.key, entry_of(request), request.fence, milliseconds(seconds))

    def promises(self, reply: object) -> bool:
        return reply == 1

    def result(self) -> bool | None:
        return None if isinstance(self.reply, RedisError) else bool(self.reply)


class Claim(Call):
    """Makes a reservation a lease. It is done as soon as it is sent."""

    script, words = lua.RENEW, 9
    start = opening(script, words)

    def __init__(self, request: Request) -> None:
        self.key, self.shard = request.key, request.shard
        self.arguments = request.parts + number(request.fence) + number(milliseconds(request.lease))


class Release(Call):
    script, words = lua.RELEASE, 9
    start = opening(script, words)

    def __init__(self, request: Request) -> None:
        self._request = request
        self.key = request.key
        self.arguments = (
            (request.parts or keys_and_entry(request))
            + number(request.fence)
            + (number(TOMBSTONE_MS) if request.in_doubt else _ZERO)
        )

    def narrow_to_one_key(self) -> bool:
        request = self._request
        if self.has_one_key() or request.in_doubt or not request.fence:
            return False
        self._set([self.key], entry_of(request), request.fence, 0)
        return True

    def result(self) -> bool | None:
        found = self.reply
        if type(found) is list:
            found, wake_ups = found
            for each in wake_ups:
                pass_on(each)
        elif type(found) is not int:
            return None
        self._request.standing = self._request.in_doubt = False
        # It finds nothing if its first copy did the work. After a restart or a failover, that
        # copy is no explanation: the lock was forgotten.
        return found == 1 or self.resent


class Inspect(Call):
    script = lua.INSPECT

    def __init__(self, key: str) -> None:
        self._set(keys_of(key, token=""))

    def result(self) -> Inspection:
        if isinstance(self.reply, RedisError):
            raise fault_from(self.reply, self.server)
        holders, waiters, *foreign_ms = self.reply
        foreign = [replace(FOREIGN, time_left=ms / 1000 if ms >= 0 else None) for ms in foreign_ms]
        return Inspection(foreign or _contenders(holders), _contenders(waiters))


class Evict(Call):
    script = lua.EVICT

    def __init__(self, key: str, holder_id: str) -> None:
        self._set(keys_of(key, token=""), holder_id)

    def result(self) -> bool:
        if isinstance(self.reply, RedisError):
            raise fault_from(self.reply, self.server)
        return bool(self.reply)


class Probe(Call):
    """Fails wherever a grant of `key` would."""

    script = lua.PROBE

    def __init__(self, key: str) -> None:
        self._set(keys_of(key, "probe"))

    def promises(self, reply: object) -> bool:
        return True


def _contenders(described: Sequence[Any] = ()) -> list[Contender]:
    return [contender_from(*each) for each in described]


def _until_next_keep_alive() -> float:
    """All waiters keep one beat, and so share round trips. One just ahead of it skips it."""
    slack = base.KEEP_ALIVE / 20
    beat = base.KEEP_ALIVE - slack
    return beat + slack - (monotonic() + slack) % beat
