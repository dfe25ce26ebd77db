"""A server of the fleet. Like gunicorn, it loads the application once, and forks its workers.

Each line of its input names a worker's host, and it answers with that worker's process id. Release
0.2 runs this file too.
"""

import json
import logging
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import redis

import userlock
from userlock import Quorum

from . import bank
from .breakages import BREAKAGES, replace
from .history import History
from .settings import GRACE, LOCK, owner_of

IS_0_2 = not hasattr(userlock.EventKind, "RECLAIMED")

unanswered = set()  # the tokens whose release was left to the background


class Attempt:
    """One try of a client's request. It writes down what its leases say."""

    def __init__(self, history, transfer, seconds):
        self.transfer = transfer
        owners = dict.fromkeys(owner_of(transfer[side]) for side in ("source", "target"))
        self.users = [("KR", owner) for owner in owners]
        self.name = os.urandom(8).hex()
        self.outcome = "replayed"  # unless the bank says otherwise
        self._note = partial(history.note, pid=os.getpid(), key=transfer["key"], attempt=self.name)
        self._seconds = seconds
        self._asked = time.monotonic()
        self._leases, self._valid_until = {}, {}  # by user

    @contextmanager
    def inside(self, leases):
        for (_, user), lease in zip(self.users, leases, strict=True):
            self._leases[user] = lease
            self._note("entered", user=user, asked=self._asked, is_of_0_2=IS_0_2)
        try:
            self._look()
            yield
        finally:
            self._look()
            for user, lease in self._leases.items():
                valid_until = self._valid_until.get(user, 0)
                self._note("ended", user=user, valid_until=valid_until, ran_out=has_run_out(lease))

    def charge(self):
        """The history stands for the payment provider."""
        self._note("charged")

    def linger(self, phase):
        self._note(phase)
        end = time.monotonic() + self._seconds[phase]
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
            self._look()

    def finish(self):
        for user, lease in self._leases.items():
            self._note("left", user=user, lost=lease.lost, answered=was_release_answered(lease))
        self._note("attempt", outcome=self.outcome)

    def _look(self):
        now = time.monotonic()  # first, so that a pause can't make a lease seem valid for longer
        self._valid_until |= {user: now for user, lease in self._leases.items() if lease.locked}


def has_run_out(lease):
    """No public name tells why a lease was lost."""
    loss = lease._acquisition.loss()
    return loss is not None and loss.name in ("EXPIRED", "OVERRAN")


def was_release_answered(lease):
    """Whether Redis answered it while the lease lasted."""
    held = lease._acquisition
    return held.request.token not in unanswered and time.monotonic() < held.lasts_until


def watch_releases():
    from userlock._acquisition.releaser import _Background

    def note_and_put(self, work, put=_Background.put):
        unanswered.add(work.request.token)
        put(self, work)

    replace(_Background, "put", note_and_put)


def target_of(kind, ports, host):
    """This worker reaches every server through relays on `host`, a loopback address of its own."""
    if kind == "sentinel":
        sentinel = redis.Sentinel([(host, port) for port in ports], force_master_ip=host)
        return sentinel.master_for("locks")
    if kind == "cluster":
        return redis.RedisCluster(host, ports[0], address_remap=lambda address: (host, address[1]))
    urls = [f"redis://{host}:{port}" for port in ports]
    return Quorum(urls) if kind == "quorum" else urls[0]


@contextmanager
def ending_on_error(history):
    try:
        yield
    except BaseException:
        history.note("crashed", error=traceback.format_exc())
        os._exit(1)


def serve(listener, handle, history):
    def answer(client):
        with ending_on_error(history), client, client.makefile("rb") as lines:
            if line := lines.readline():
                attempt = Attempt(history, **json.loads(line))
                result = handle(attempt)
                attempt.finish()
                with suppress(OSError):  # the client may have given up
                    client.sendall(json.dumps(result).encode())

    parent = os.getppid()
    listener.settimeout(0.5)
    while os.getppid() == parent:
        with suppress(TimeoutError):
            threading.Thread(target=answer, args=(listener.accept()[0],)).start()


def note_reclaim(history, event):
    if event.kind is userlock.EventKind.RECLAIMED:
        history.note("reclaimed")


def main(
    kind, ports, replicas, database_url, history_path, listeners, breakage, creates_tables, uses
):
    """`uses` has the options of the `Bank`."""
    assert Path(userlock.__file__).parents[1] == Path.cwd(), userlock.__file__
    logging.disable()
    history, settings = History(history_path), {**LOCK, "replicas": replicas}
    if not IS_0_2:
        settings |= {"grace": GRACE, "on_event": partial(note_reclaim, history)}
    watch_releases()
    if creates_tables:
        bank.create_tables(database_url, uses["is_checked"])
    if breakage:
        BREAKAGES[breakage](settings)

    # No child is reaped, so that its process id stays its own while the campaign may signal it.
    for host in map(str.strip, sys.stdin):
        if pid := os.fork():
            print(pid, flush=True)
            continue
        with ending_on_error(history):
            own = bank.Bank(target_of(kind, ports, host), settings, database_url, **uses)
            serve(socket.socket(fileno=listeners[host]), own.handle, history)
        os._exit(0)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
