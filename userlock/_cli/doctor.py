"""`userlock doctor`: is this deployment fit for locks?"""

import os
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from .._api.lock import UserLock
from .._errors import LockUsageError, UserLockError
from .._scope import WHOLE_USER
from .._stores.base import Failed, Release, Renewal, Request, Store, StoreError
from .._stores.quorum.store import QuorumStore
from .._stores.redis.format import channel_of
from .._stores.redis.grace import fields_of, grace_left
from .._stores.redis.transport.faults import fault_from
from .._stores.redis.transport.greeting import UNGREETED, Primary
from .._stores.redis.transport.server import Server
from .._stores.tokens import Tokens
from .output import in_grace, print_json, print_table
from .servers import ask, ask_if_allowed, connection_to, primary_on

OK, WARNING, DANGER = "ok", "warning", "danger"
OLDEST_VERSION = (6, 0)
SLOW_ROUND_TRIP = 0.01
WAKE_UP_PATIENCE = 1.0
ACL_FIX = "grant the rights under 'ACL' in docs/redis.md"
SERVICES_FIX = "see 'Managed services and proxies' in docs/redis.md"
GRACE_FIX = "leave grace at its default"
UNPROTECTED = "a restart or a failover can let a second request in beside a holder"
REACH_FIX = "check the URL, and that the server is up, takes writes and has its replicas"


class Finding(NamedTuple):
    level: str
    check: str
    detail: str
    fix: str | None = None


def run_doctor(locks: UserLock, *, as_json: bool) -> int:
    store = locks._manager().store
    servers, is_quorum = store.primaries(), isinstance(store, QuorumStore)
    reports = [list(_check_server(locks, server, is_quorum=is_quorum)) for server in servers]
    findings = [finding for report in reports for finding in report]
    if all(report[0].check == "connection" for report in reports):
        raise StoreError(findings[0].detail)
    if is_quorum:
        findings += _check_quarantine(locks)
    findings.append(_check_hold(locks))
    if findings[-1].level == OK and not is_quorum:
        findings.append(_check_wake_up(locks, servers[0]))

    is_fit = all(finding.level != DANGER for finding in findings)
    if as_json:
        print_json({"ok": is_fit, "checks": [finding._asdict() for finding in findings]})
    else:
        rows = [
            [f.level, f.check, f"{f.detail.rstrip('.')}. Fix: {f.fix}" if f.fix else f.detail]
            for f in findings
        ]
        print_table("RESULT CHECK DETAIL", rows)
    return 0 if is_fit else 1


def _check_server(locks: UserLock, server: Server, *, is_quorum: bool) -> Iterator[Finding]:
    try:
        with connection_to(server) as connection:
            is_proxy = server.hangs_up_on_info  # and on TIME and SCAN, so those are not sent
            command = "PING" if is_proxy else "TIME"
            times = [_timed_round_trip(connection, command) for _ in range(21)]
            about = {} if is_proxy else _info(connection)
            can_scan = not is_proxy and ask_if_allowed(connection, "SCAN", 0)
            primary = None
            if greet := locks._backend.greeter_for(server):
                primary = UNGREETED if is_proxy else primary_on(connection, greet)
    except (StoreError, LockUsageError) as error:
        # A quorum lives with a minority down, and the hold shows whether it is one.
        yield Finding(WARNING if is_quorum else DANGER, "connection", str(error), REACH_FIX)
        return

    latency = statistics.median(times)
    detail = (
        f"{server.endpoint} answers in {latency * 1000:.2f} ms, and a hold takes two round trips"
    )
    is_slow = latency > SLOW_ROUND_TRIP
    yield _finding(
        WARNING if is_slow else OK, "latency", detail, "move Redis closer, or relieve it"
    )
    if not is_quorum:
        yield _check_grace(server, primary)
    if is_proxy:
        detail = (
            f"{server.endpoint} hangs up on INFO, as twemproxy does. Locks work, but `list` does "
            "not, and the version and eviction policy are unknown"
        )
        yield Finding(WARNING, "proxy", detail, "run doctor on the servers behind it too")
        return
    if not can_scan:
        detail = f"{server.endpoint} refuses SCAN, which `list` needs"
        yield Finding(WARNING, "ACL", detail, "allow +scan")
    if "redis_version" not in about:
        detail = f"{server.endpoint} refuses INFO, so its version and eviction policy are unknown"
        yield Finding(WARNING, "ACL", detail, "allow +info")
        return

    version = about["redis_version"]
    kind = next((each for each in ("valkey", "dragonfly") if f"{each}_version" in about), "redis")
    name = f"{kind.title()} {about[f'{kind}_version']}"
    is_old = tuple(map(int, re.findall(r"\d+", version))) < OLDEST_VERSION
    detail = f"{server.endpoint} runs {name}"
    yield _finding(DANGER if is_old else OK, "version", detail, "upgrade to 6.0 or later")
    yield _check_eviction(server, about)
    # The one hold below reaches a single shard, and a quorum would outvote this server.
    if 0 < int(about.get("maxmemory", 0)) <= int(about.get("used_memory", 0)):
        yield Finding(
            DANGER, "memory", f"{server.endpoint} is full", "raise maxmemory, or free some"
        )


def _check_grace(server: Server, primary: Primary | None) -> Finding:
    if primary is None:
        return Finding(WARNING, "grace", f"it is turned off, so {UNPROTECTED}", GRACE_FIX)
    if primary.error is not None:
        error = fault_from(primary.error, server)
        return Finding(DANGER, "grace", f"its marker could not be read: {error}", _fix_for(error))
    if not primary.name:
        detail = f"{server.endpoint} hides INFO, so {UNPROTECTED}"
        return Finding(WARNING, "grace", detail, "allow +info, or connect without a proxy")
    if left := grace_left(primary):
        return Finding(OK, "grace", f"{server.endpoint} {in_grace(left)}")
    return Finding(OK, "grace", f"holders can reclaim their locks if {server.endpoint} is replaced")


def _check_quarantine(locks: UserLock) -> Iterator[Finding]:
    seconds = locks._manager().store.longest_grant
    if seconds == inf:
        yield Finding(WARNING, "grace", f"there is no quarantine, so {UNPROTECTED}", GRACE_FIX)
        return
    detail = f"a server that has just started has no vote for {seconds:g} s"
    with suppress(UserLockError):  # the check of a hold reports that
        if left := locks.inspect(("doctor", 0)).grace:
            detail = f"the quorum {in_grace(left)}"
    yield Finding(OK, "grace", detail)


def _check_eviction(server: Server, about: dict[str, str]) -> Finding:
    policy = about.get("maxmemory_policy", "unknown")
    detail = f"{server.endpoint} has maxmemory-policy {policy}"
    if policy == "noeviction":
        return Finding(OK, "eviction", detail)
    fix = "set maxmemory-policy to noeviction, or give locks a server of their own"
    if about.get("maxmemory", "0") == "0":
        return Finding(
            WARNING, "eviction", f"{detail}, which will drop locks if maxmemory is set", fix
        )
    return Finding(DANGER, "eviction", f"{detail}, which drops held locks when memory is full", fix)


def _check_hold(locks: UserLock) -> Finding:
    """Takes every step that a request can, on a user that nobody else has."""
    store, user = locks._manager().store, ("doctor", os.urandom(8).hex())
    waiter = _new_request(locks.key(user), Tokens())
    try:
        with locks.hold(user, label="userlock doctor", wait=0) as lease:
            held = lease._acquisition
            assert held is not None
            _join_queue(store, waiter)
            locks.inspect(user)
            steps = store.renew([Renewal(held.request, held.fence, 1)])
            steps += store.release([Release(waiter, in_doubt=True)])  # which leaves a tombstone
        if None in steps or lease.lost or locks.inspect(user).holders:
            return Finding(DANGER, "hold", "a renewal or release was refused", ACL_FIX)
    except (UserLockError, StoreError) as error:
        return Finding(DANGER, "hold", str(error), _fix_for(error))
    return Finding(OK, "hold", "took, renewed, queued for and released a lock")


def _check_wake_up(locks: UserLock, server: Server) -> Finding:
    """Listens as a process of its own would, while the lock is handed to that process."""
    store, user, tokens = locks._manager().store, ("doctor", os.urandom(8).hex()), Tokens()
    waiter = _new_request(locks.key(user), tokens)
    try:
        with connection_to(server) as connection:
            ask(connection, "SUBSCRIBE", channel_of(tokens.client))
            with locks.hold(user, label="userlock doctor", wait=0):
                _join_queue(store, waiter)
                released_at = time.monotonic()
            if connection.can_read(WAKE_UP_PATIENCE):
                delay = (time.monotonic() - released_at) * 1000
                return Finding(OK, "wake-up", f"a waiter heard of a release after {delay:.2f} ms")
        detail = "no wake-up came, so a waiter may enter up to 1 s late"
    except (UserLockError, StoreError) as error:
        cause = "the proxy has no SUBSCRIBE" if server.hangs_up_on_info else error
        detail = f"waiters will poll every 50 ms: {cause}"
    finally:
        store.release([Release(waiter)])
    fix = "allow &userlock:wake:* +subscribe +publish in the ACL, or connect without a proxy"
    return Finding(WARNING, "wake-up", detail, fix)


def _fix_for(error: Exception) -> str:
    if not isinstance(error, LockUsageError):
        return REACH_FIX
    return ACL_FIX if "ACL" in str(error) else SERVICES_FIX  # the others say what to do themselves


def _new_request(key: str, tokens: Tokens) -> Request:
    return Request(key, tokens.new(), WHOLE_USER, "userlock doctor", 1, 1, os.getpid())


def _join_queue(store: Store, request: Request) -> None:
    if isinstance(answer := store.acquire(request, True, None), Failed):
        raise answer.error


def _finding(level: str, check: str, detail: str, fix: str) -> Finding:
    return Finding(level, check, detail, None if level == OK else fix)


def _timed_round_trip(connection: Any, command: str) -> float:
    started = time.perf_counter()
    ask_if_allowed(connection, command)
    return time.perf_counter() - started


def _info(connection: Any) -> dict[str, str]:
    text = b"".join(ask_if_allowed(connection, "INFO", part) for part in ("server", "memory"))
    return fields_of(text)
