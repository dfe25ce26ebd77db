"""Each step of the store as a call of its script, and what the reply means."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from redis import RedisError

from .. import base
from ..base import Busy, Contender, Inspection, Request
from . import lua
from .faults import fault_from
from .record import FOREIGN, contender_from, entry_of, keys_of
from .server import Server

TOMBSTONE_MS = 30_000


class Call:
    """One run of a script. Every script is safe to send twice."""

    __slots__ = (
        "asking", "command", "done", "key", "reply", "resent", "run_id", "script", "server",
        "unanswered",
    )  # fmt: skip

    server: Server  # the one that gave the reply, or failed to

    def __init__(self, script: lua.Script, keys: Sequence[str], *arguments: str | int) -> None:
        self.script = script
        self.key = keys[0]
        self.command = (b"EVALSHA", script.sha, len(keys), *keys, *arguments)
        self.reply: Any = None  # or the RedisError that took its place
        self.done = False
        self.unanswered = 0  # copies that were sent, and may have run or may yet
        self.run_id = ""  # of the server process that got the first unanswered copy
        self.resent = False  # the last copy went to that same process
        self.asking = False  # it follows a cluster's ASK

    def finish(self, reply: object, server: Server) -> None:
        self.reply = reply
        self.server = server
        self.done = True

    def promises(self, reply: object) -> bool:
        """Whether `reply` is a promise, which counts only once the replicas have it."""
        return False

    def has_one_key(self) -> bool:
        return self.command[2] == 1

    def narrow_to_one_key(self) -> bool:
        """Do without the helper keys from now on, if that is possible and new."""
        return False


class Acquire(Call):
    __slots__ = ("_was_in_doubt", "request")

    def __init__(self, request: Request, *, queue: bool) -> None:
        super().__init__(
            lua.ACQUIRE,
            keys_of(request.key, request.token),
            entry_of(request),
            _ms(request.lease),
            _ms(base.PLACE) if queue else 0,
            request.max_waiters,
            request.ticket,
        )
        self.request = request
        # Assume the worst until the reply is recorded, in case the caller is killed before that.
        self._was_in_doubt, request.in_doubt = request.in_doubt, True

    def promises(self, reply: object) -> bool:
        return isinstance(reply, bytes)

    def result(self) -> Busy | None:
        request, reply = self.request, self.reply
        request.standing = request.standing or not isinstance(reply, RedisError)
        request.in_doubt = self._was_in_doubt or self.unanswered > 0
        if isinstance(reply, RedisError):
            raise fault_from(reply, self.server)
        if not isinstance(reply, list):
            request.fence = int(reply)
            return None

        outcome, ticket, holder, first_expiry_ms, *described = reply
        request.standing = outcome == b"queued"
        if request.standing:
            request.ticket = int(ticket)
        # Nobody announces a foreign release, or the expiry of a dead holder.
        recheck = base.POLL if holder == b"foreign" else first_expiry_ms / 1000
        return Busy(
            held_elsewhere=holder != b"here",
            recheck=min(recheck, base.KEEP_ALIVE),
            will_wake=False,
            queue_full=outcome == b"full",
            holders=[FOREIGN] if holder == b"foreign" else _contenders(*described),
        )


class Renew(Call):
    __slots__ = ()

    def __init__(self, request: Request, seconds: float) -> None:
        # With a single key, it is served also while a cluster moves the key's slot.
        super().__init__(lua.RENEW, [request.key], entry_of(request), request.fence, _ms(seconds))

    def promises(self, reply: object) -> bool:
        return reply == 1

    def result(self) -> bool | None:
        return None if isinstance(self.reply, RedisError) else bool(self.reply)


class Release(Call):
    __slots__ = ("_request",)

    def __init__(self, request: Request) -> None:
        keys, tombstone = keys_of(request.key, request.token), TOMBSTONE_MS * request.in_doubt
        super().__init__(lua.RELEASE, keys, entry_of(request), request.fence, tombstone)
        self._request = request

    def narrow_to_one_key(self) -> bool:
        if self.has_one_key() or self._request.in_doubt or not self._request.fence:
            return False
        self.command = (*self.command[:2], 1, self.key, *self.command[-3:])
        return True

    def result(self) -> bool | None:
        if isinstance(self.reply, RedisError):
            return None
        self._request.standing = self._request.in_doubt = False
        # It finds nothing if its first copy did the work. After a restart or a failover, that
        # copy is no explanation: the lock was forgotten.
        return bool(self.reply or self.resent)


class Inspect(Call):
    __slots__ = ()

    def __init__(self, key: str) -> None:
        super().__init__(lua.INSPECT, keys_of(key, token=""))

    def result(self) -> Inspection:
        if isinstance(self.reply, RedisError):
            raise fault_from(self.reply, self.server)
        holders, waiters, *foreign_ms = self.reply
        foreign = [replace(FOREIGN, time_left=ms / 1000 if ms >= 0 else None) for ms in foreign_ms]
        return Inspection(foreign or _contenders(holders), _contenders(waiters))


class Evict(Call):
    __slots__ = ()

    def __init__(self, key: str, holder_id: str) -> None:
        super().__init__(lua.EVICT, keys_of(key, token=""), holder_id)

    def result(self) -> bool:
        if isinstance(self.reply, RedisError):
            raise fault_from(self.reply, self.server)
        return bool(self.reply)


class Probe(Call):
    """Fails wherever a grant of `key` would."""

    __slots__ = ()

    def __init__(self, key: str) -> None:
        super().__init__(lua.PROBE, keys_of(key, "probe"))

    def promises(self, reply: object) -> bool:
        return True


def _contenders(described: Sequence[Any] = ()) -> list[Contender]:
    return [contender_from(*each) for each in described]


def _ms(seconds: float) -> int:
    return ceil(seconds * 1000)
