"""`userlock demo`: finds a store, and plays each scene on it."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from .._api.lock import UserLock
from . import demo_double_tap
from .throwaway import throwaway_redis


def run_demo(url: str | None) -> int:
    """Returns the exit status: 1 if the books are wrong where userlock should keep them right."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="userlock-demo-")))
        if url is not None:
            source = "the store given with --url"
        elif program := shutil.which("redis-server"):
            url = stack.enter_context(throwaway_redis(program, folder))
            source = "a throwaway redis-server"
        else:
            url, source = "memory://", "memory://, as no redis-server is on PATH"
        # A prefix of its own keeps the demo off real users' locks.
        prefix = f"UserLockDemo:{os.urandom(4).hex()}"
        with UserLock(url, prefix=prefix, grace=0) as locks, locks.hold(("KR", 0)):
            pass  # a wrong URL should fail here, before anything is printed

        print(f"Using {source}.")
        balanced = [demo_double_tap.run(url, prefix, folder)]
        try:
            # These are imported only here, since SQLAlchemy is optional.
            from . import demo_lost_reply, demo_paused_holder
        except ImportError as error:
            if not (error.name or "").startswith("sqlalchemy"):
                raise
            print("\nScene 2 (checked commits) and 3 (once) need: pip install 'sqlalchemy>=2'")
        else:
            balanced.append(demo_paused_holder.run(url, prefix, folder))
            balanced.append(demo_lost_reply.run(url, prefix, folder))
    return 0 if all(balanced) else 1
