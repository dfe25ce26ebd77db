"""A server of the fleet. Like gunicorn, it loads the application once, and forks its workers.

Each line of its input names a worker's host, and it answers with that worker's process id. The
release runs this file too. It has no checked commits, so there a request only holds its locks.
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
from userlock import LockBusy, LockUnavailable, Quorum, UserLock

from .breakages import BREAKAGES, replace
from .history import History
from .settings import LOCK, owner_of

IS_RELEASE = not hasattr(userlock, "Once")

unanswered = set()  # the tokens whose release was left to the background


class Attempt:
    """One try of a client's request. It writes down what its leases say."""

    def __init__(self, history, transfer, seconds):
        self.transfer = transfer
        owners = dict.fromkeys(owner_of(transfer[side]) for side in ("source", "target"))
        self.users = [("KR", owner) for owner in owners]
        self.outcome = "held"
        self._note = partial(history.note, pid=os.getpid(), key=transfer["key"])
        self._seconds = seconds
        self._asked = time.monotonic()
        self._leases, self._valid_until = {}, {}

    @contextmanager
    def inside(self, leases):
        for (_, user), lease in zip(self.users, leases, strict=True):
            self._leases[hold := os.urandom(8).hex()] = lease
            self._note("entered", hold=hold, user=user, asked=self._asked)
        try:
            self._look()
            yield
        finally:
            self._look()
            for hold in self._leases:
                self._note("ended", hold=hold, valid_until=self._valid_until.get(hold, 0))

    def linger(self, phase):
        self._note(phase)
        end = time.monotonic() + self._seconds[phase]
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
            self._look()

    def finish(self):
        for hold, lease in self._leases.items():
            self._note("left", hold=hold, lost=lease.lost, answered=was_release_answered(lease))
        self._note("attempt", outcome=self.outcome)

    def _look(self):
        now = time.monotonic()  # first, so that a pause can't make a lease seem valid for longer
        self._valid_until |= {hold: now for hold, lease in self._leases.items() if lease.locked}


def was_release_answered(lease):
    """Whether Redis answered it while the lease lasted. No public name tells."""
    if IS_RELEASE:
        return not lease._hold.request.needs_release and time.monotonic() < lease._hold.valid_until
    held = lease._acquisition
    return held.request.token not in unanswered and time.monotonic() < held.lasts_until


def watch_releases():
    from userlock._acquisition.releaser import _Background

    def note_and_put(self, work, put=_Background.put):
        unanswered.add(work.request.token)
        put(self, work)

    replace(_Background, "put", note_and_put)


def only_hold(locks, attempt):
    with suppress(LockBusy, LockUnavailable), locks.hold_all(*attempt.users) as leases:
        with attempt.inside(leases):
            attempt.linger("before_commit")
            attempt.linger("after_commit")


def target_of(kind, ports, host):
    """This worker reaches every server through relays on `host`, a loopback address of its own."""
    if kind == "sentinel":
        sentinel = redis.Sentinel([(host, port) for port in ports], force_master_ip=host)
        return sentinel.master_for("locks")
    if kind == "cluster":
        return redis.RedisCluster(host, ports[0], address_remap=lambda address: (host, address[1]))
    urls = [f"redis://{host}:{port}" for port in ports]
    return Quorum(urls, quarantine=LOCK["lease"]) if kind == "quorum" else urls[0]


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


def main(kind, ports, replicas, database_url, history_path, listeners, breakage, creates_tables):
    assert Path(userlock.__file__).parents[1] == Path.cwd(), userlock.__file__
    logging.disable()
    history = History(history_path)
    if not IS_RELEASE:
        from . import bank

        watch_releases()
        if creates_tables:
            bank.create_tables(database_url)
        if breakage:
            BREAKAGES[breakage]()

    # No child is reaped, so that its process id stays its own while the campaign may signal it.
    for host in map(str.strip, sys.stdin):
        if pid := os.fork():
            print(pid, flush=True)
            continue
        with ending_on_error(history):
            target, settings = target_of(kind, ports, host), {**LOCK, "replicas": replicas}
            if IS_RELEASE:
                handle = partial(only_hold, UserLock(target, **settings))
            else:
                handle = bank.new_handler(target, settings, database_url)
            serve(socket.socket(fileno=listeners[host]), handle, history)
        os._exit(0)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
