"""The `userlock` command."""

import argparse
import logging
import sys

from .._errors import UserLockError
from .demo import run_demo


def main() -> int:
    parser = argparse.ArgumentParser(prog="userlock")
    verbs = parser.add_subparsers(required=True, metavar="VERB", dest="verb")
    summary = "fire double taps at a small shop, without the lock and with it"
    demo = verbs.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--url",
        help="the Redis to use (default: a throwaway redis-server if there is one, else memory://)",
    )
    arguments = parser.parse_args()
    logging.getLogger("userlock").setLevel(logging.ERROR)  # an outage is reported below, once
    try:
        return run_demo(arguments.url)
    except (UserLockError, OSError) as error:
        print(f"userlock: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
