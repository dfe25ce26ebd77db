"""The names and entries of stored format 1. `lua/holders.lua` has the rest of it."""

import json
from contextlib import suppress
from functools import lru_cache
from math import ceil
from typing import Any
from urllib.parse import quote, unquote

from ..._contender import Contender
from ..._scope import Scope
from ..base import Offer, Request, hostname
from ..waiters import wake

FOREIGN = Contender(id="foreign", label="foreign", host=None, pid=None, age=None, foreign=True)


def keys_of(key: str, token: str) -> tuple[str, ...]:
    """The KEYS of every script. The braces keep them all in the key's cluster slot."""
    tag = f"{{{key}}}:"
    return key, f"{tag}queue", f"{tag}alive", f"{tag}fence", f"{tag}gone:{token}", f"{tag}reclaimed"


def marker_key(prefix: str, number: int) -> str:
    """Where a primary keeps its grace. `number` chooses the cluster slot."""
    return f"{{{prefix}:{number}}}:grace"


def milliseconds(seconds: float) -> int:
    return ceil(seconds * 1000)


def channel_of(client_name: str) -> str:
    return f"userlock:wake:{client_name}"


def entry_of(request: Request) -> str:
    return f"{request.token} {_describe(request.scope, request.label, request.pid)}"


@lru_cache(maxsize=1024)
def _describe(scope: Scope, label: str, pid: int) -> str:
    """An entry, after its token."""
    names = "".join(f",{quote(name, safe='')}" for name in sorted(scope.resources or ()))
    about = json.dumps({"label": label, "host": hostname.get(), "pid": pid}, separators=(",", ":"))
    return f"{'s' if scope.shared else 'x'}{names} {about}"


def contender_from(entry: bytes, age_ms: int, left_ms: int | None = None) -> Contender:
    """A holder counts whatever its entry says, so what can't be read of that is left unknown."""
    token, scope, about_json = entry.decode(errors="replace").split(" ", 2)
    mode, *names = scope.split(",")
    about: dict[str, Any] = {}
    with suppress(ValueError, TypeError, RecursionError):
        about |= json.loads(about_json)
    label, host, pid = about.get("label"), about.get("host"), about.get("pid")
    return Contender(
        id=token,
        label=label if isinstance(label, str) else "unknown",
        host=host if isinstance(host, str) else None,
        pid=pid if isinstance(pid, int) else None,
        age=max(age_ms, 0) / 1000,
        time_left=None if left_ms is None else left_ms / 1000,
        resources=frozenset(map(unquote, names)) or None,
        shared=mode == "s",
    )


def deliver_wake_up(message: bytes) -> None:
    """Wake the request for which the lock has been reserved, if it still waits."""
    fields = message.split()
    if len(fields) >= 3 and fields[1].isdigit() and fields[2].isdigit():
        wake(fields[0].decode(errors="replace"), Offer(int(fields[1]), int(fields[2])))
