"""`status`, `list` and `release`."""

import re
import sys
import time
from dataclasses import asdict
from urllib.parse import unquote

from .._api.lock import UserLock
from .._contender import Contender, Inspection
from .._errors import LockUnavailable, LockUsageError
from .._stores.base import StoreError
from .._stores.quorum.store import QuorumStore
from .._stores.redis.grace import grace_left
from .._stores.redis.transport.server import Server
from .._stores.tokens import is_same_request
from .._user import GUEST, Guest, User
from .output import complain, in_grace, print_json, print_table, printable
from .servers import ask, connection_to, primary_on

WATCH_INTERVAL = 1.0
CLEAR_SCREEN = "\x1b[H\x1b[2J"


def show_status(locks: UserLock, user: User, *, as_json: bool) -> int:
    state = locks.inspect(user)
    if as_json:
        print_json(_record(locks, user, state))
    elif state.holders or state.waiters:
        rows = [_row("holds", each) for each in state.holders]
        rows += [_row("waits", each) for each in state.waiters]
        print_table("STATE ID LABEL SCOPE HOST PID AGE LEFT", rows)
    else:
        print(f"{printable(user)} {'has no holder' if state.grace else 'is free'}")
    if state.grace and not as_json:
        print(f"Redis {in_grace(state.grace)}")
    return 0


def list_locks(locks: UserLock, *, as_json: bool, watch: bool) -> int:
    if not watch:
        return _list_once(locks, as_json=as_json)
    while True:
        try:
            _list_once(locks, as_json=as_json, clear=not as_json and sys.stdout.isatty())
        except (StoreError, LockUnavailable) as error:
            complain(str(error))
        time.sleep(WATCH_INTERVAL)


def _list_once(locks: UserLock, *, as_json: bool, clear: bool = False) -> int:
    users, is_complete = _locked_users(locks)
    states = [(user, state) for user in users if (state := locks.inspect(user)).holders]
    states.sort(key=lambda each: (-len(each[1].waiters), -(each[1].holders[0].age or 0)))
    print(CLEAR_SCREEN * clear, end="")
    if as_json:
        print_json([_record(locks, user, state) for user, state in states])
    elif states:
        rows = [[u, len(s.waiters), len(s.holders), *_row("", s.holders[0])[2:]] for u, s in states]
        print_table("USER WAITERS HOLDERS LABEL SCOPE HOST PID AGE LEFT", rows)
    else:
        print("no lock is held", flush=True)
    return 0 if is_complete else 1


def release_holder(locks: UserLock, user: User, holder_id: str, *, as_json: bool) -> int:
    holders = {holder.id: holder for holder in locks.inspect(user).holders}
    if holder_id in holders and holders[holder_id].foreign:
        raise LockUsageError(f"another service holds {user}, and its lock is never touched")
    if holder_id not in holders or not _evict(locks, user, holder_id):
        raise LockUsageError(f"{holder_id!r} does not hold {user}; see `userlock status`")
    holder = holders[holder_id]
    if as_json:
        print_json({"user": str(user), "released": asdict(holder)})
    else:
        print(f"released {printable(holder_id)}")
    complain(
        f"warning: {holder.label!r} may still be running, as pid {holder.pid} on {holder.host}"
    )
    return 0


def _evict(locks: UserLock, user: User, holder_id: str) -> bool:
    """A request for an id such as "022" holds the key of "22" as well."""
    store = locks._manager().store
    holders = [
        (key, each.id) for key in locks._keys_of(user) for each in store.inspect(key).holders
    ]
    return True in [store.evict(*each) for each in holders if is_same_request(each[1], holder_id)]


def _locked_users(locks: UserLock) -> tuple[set[User], bool]:
    """Also says whether enough servers answered for that to be all of them."""
    store = locks._manager().store
    servers = store.primaries()
    users: set[User] = set()
    failures = []
    for server in servers:
        try:
            users |= _scan(locks, server)
        except StoreError as failure:
            failures.append(failure)
    may_fail = len(servers) // 2 if isinstance(store, QuorumStore) else 0
    if failures and (len(failures) == len(servers) or len(failures) > may_fail > 0):
        raise failures[0]
    for each in failures:
        complain(f"warning: {each}")
    if isinstance(store, QuorumStore) and (left := locks.inspect(("list", 0)).grace):
        complain(f"the quorum {in_grace(left)}")
    return users, len(failures) <= may_fail


def _scan(locks: UserLock, server: Server) -> set[User]:
    start = f"{locks._prefix}:"
    pattern = re.sub(r"[][*?\\]", r"\\\g<0>", start) + "*"
    users, cursor = set(), None
    with connection_to(server) as connection:
        if server.hangs_up_on_info:
            raise LockUsageError(f"{server.endpoint} is a proxy without SCAN; list its servers")
        greet = locks._backend.greeter_for(server)
        if greet and (left := grace_left(primary_on(connection, greet))):
            complain(f"{server.endpoint} {in_grace(left)}")
        while cursor != b"0":
            cursor, keys = ask(connection, "SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
            for key in keys:
                region, _, id_text = key.decode(errors="replace")[len(start) :].partition(":")
                try:
                    is_guest = id_text.startswith(GUEST)
                    users.add(
                        Guest(region, id_text) if is_guest else User(region, unquote(id_text))
                    )
                except LockUsageError:
                    continue  # some other key with this prefix
    return users


def _record(locks: UserLock, user: User, state: Inspection) -> dict[str, object]:
    return {"user": str(user), "key": locks.key(user), **asdict(state)}


def _row(state: str, each: Contender) -> list[object]:
    scope = ",".join(sorted(each.resources or ["user"])) + " (shared)" * each.shared
    times = [
        None if seconds is None else f"{seconds:.1f}s" for seconds in (each.age, each.time_left)
    ]
    return [state, each.id, each.label, scope, each.host, each.pid, *times]
