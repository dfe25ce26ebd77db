"""For the tests of the programs in examples/."""

import sqlite3
import time
from contextlib import closing

from . import PATIENCE

# This leaves what a worker leaves if it is killed between its commit and its answer.
FORGET_ANSWERS = "UPDATE userlock_receipts SET answer = NULL"


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def repeat_until_refused(attempt):
    """On a busy machine, taps that are sent together may still be served one after the other."""
    deadline = time.monotonic() + PATIENCE
    while not attempt():
        assert time.monotonic() < deadline, "no commit was refused"
