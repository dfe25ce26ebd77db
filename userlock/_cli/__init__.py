"""The `userlock` command: its arguments, and its errors as one line each."""

import argparse
import logging
import os
import sys
from typing import NoReturn

from .._api.lock import UserLock
from .._errors import LockBusy, LockLost, LockUnavailable, LockUsageError
from .._options import check_seconds
from .._stores import is_memory
from .._stores.base import StoreError
from .._user import GUEST, Guest, User
from .demo import run_demo
from .doctor import run_doctor
from .output import complain
from .run import run_command
from .schema import schema
from .state import list_locks, release_holder, show_status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes what it does not know, which may be a URL with its password.
        complain(
            " ".join("URL" if "://" in word or "@" in word else word for word in message.split())
        )
        sys.exit(2)


def main() -> int:
    words = sys.argv[1:]
    split = words.index("--") if "run" in words[:1] and "--" in words else len(words)
    parser = _new_parser()
    given, command = parser.parse_args(words[:split]), words[split + 1 :]
    if given.verb not in ("demo", "schema") and not given.url:
        parser.error("give --url, or set USERLOCK_URL")
    if "user" in given and str(given.user).startswith(f"{given.prefix}:"):
        parser.error("that is a key; leave out the prefix, as in KR:1024")
    if given.verb == "run" and not command:
        parser.error("the command comes after --, as in: userlock run KR:1024 -- ./repair.sh")

    logging.getLogger("userlock").setLevel(logging.CRITICAL)  # a failure is reported below, once
    try:
        if given.verb == "schema":
            return schema(given.database)
        return run_demo(given.url) if given.verb == "demo" else _serve(given, command)
    except (LockBusy, LockLost) as error:
        complain(str(error))
        return os.EX_SOFTWARE if isinstance(error, LockLost) else os.EX_TEMPFAIL
    except BrokenPipeError:  # as from `userlock list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LockUnavailable, LockUsageError, StoreError, OSError) as error:
        complain(str(error))
        is_down = given.verb == "run" and isinstance(error, LockUnavailable)
        return os.EX_UNAVAILABLE if is_down else 1
    except KeyboardInterrupt:
        return 130


def _serve(given: argparse.Namespace, command: list[str]) -> int:
    if is_memory(given.url):
        raise LockUsageError(
            "memory:// lives inside one process, where this command can't reach it"
        )
    replicas = getattr(given, "replicas", 0)
    with UserLock(given.url, prefix=given.prefix, replicas=replicas, grace=given.grace) as locks:
        match given.verb:
            case "status":
                return show_status(locks, given.user, as_json=given.json)
            case "list":
                return list_locks(locks, as_json=given.json, watch=given.watch)
            case "release":
                return release_holder(locks, given.user, given.holder, as_json=given.json)
            case "run":
                wait = check_seconds("--wait", given.wait, may_be_zero=True)
                return run_command(locks, given.user, command, wait)
            case _:
                return run_doctor(locks, as_json=given.json)


def _new_parser() -> _Parser:
    parser = _Parser(prog="userlock", description="Look at, and fix, per-user locks in Redis.")
    verbs = parser.add_subparsers(required=True, metavar="VERB", dest="verb")

    def add(name: str, summary: str, *, user: bool = False) -> argparse.ArgumentParser:
        verb = verbs.add_parser(name, help=summary, description=summary)
        url = os.environ.get("USERLOCK_URL")
        verb.add_argument("--url", default=url, help="the Redis to use (default: $USERLOCK_URL)")
        verb.add_argument("--prefix", default="GlobalUserLock", help="(default: %(default)s)")
        verb.add_argument("--grace", metavar="S", help="the application's, if it sets one")
        if name != "run":
            verb.add_argument("--json", action="store_true", help="print JSON, for scripts")
        if name in ("run", "doctor"):
            verb.add_argument("--replicas", default=0, metavar="N", help="that confirm a grant")
        if user:
            verb.add_argument("user", type=_user, metavar="USER", help="as in KR:1024")
        return verb

    add("status", "show a user's holders and waiters", user=True)
    listing = add("list", "list held locks, longest queue first")
    listing.add_argument("--watch", action="store_true", help="again every second, until Ctrl-C")
    release = add("release", "free one holder, whose handler may still be running", user=True)
    release.add_argument("--holder", required=True, metavar="ID", help="as status shows it")
    run = add("run", "run a command under a user's lock", user=True)
    run.usage = "%(prog)s [options] USER -- COMMAND..."
    run.add_argument("--wait", default=7, metavar="S", help="seconds to wait (default: 7)")
    add("doctor", "check that a deployment is fit for locks")

    summary = "print the SQL that creates the tables for checked commits and once"
    verbs.add_parser("schema", help=summary, description=summary).add_argument(
        "database", type=str.lower, choices=["postgresql", "mysql", "mariadb", "sqlite"]
    )

    summary = "show a small shop's books, without userlock and with it"
    verbs.add_parser("demo", help=summary, description=summary).add_argument(
        "--url",
        help="the Redis to use (default: a throwaway redis-server if there is one, else memory://)",
    )
    return parser


def _user(text: str) -> User:
    region, colon, id_text = text.partition(":")
    if not colon or "://" in text:
        raise argparse.ArgumentTypeError(f"write REGION:ID, as in KR:1024, not {text!r}")
    try:
        return (Guest if id_text.startswith(GUEST) else User)(region, id_text)
    except LockUsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
