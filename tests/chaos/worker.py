"""One process of the fleet: a few requests at a time add gold, and write down what they see."""

import json
import logging
import os
import random
import sys
import threading
import time

import redis

from userlock import LockBusy, LockUnavailable, Quorum, UserLock
from userlock._acquisition import acquisition, releaser
from userlock._stores.quorum import store as quorum_store

USERS = 4
REQUESTS = 3
SETTINGS = {"lease": 2, "wait": 1, "max_hold": 10, "redis_timeout": 0.4}

unanswered = set()  # the tokens whose release was left to the background


def target_of(kind, ports, host):
    """This worker reaches every server through relays on `host`, a loopback address of its own."""
    if kind == "sentinel":
        sentinel = redis.Sentinel([(host, port) for port in ports], force_master_ip=host)
        return sentinel.master_for("locks")
    if kind == "cluster":
        return redis.RedisCluster(host, ports[0], address_remap=lambda address: (host, address[1]))
    urls = [f"redis://{host}:{port}" for port in ports]
    return Quorum(urls) if kind == "quorum" else urls[0]


def serve(locks, history, seed):
    def note(kind, **facts):
        line = {"kind": kind, "hold": name, "at": time.monotonic(), **facts}
        os.write(history, json.dumps(line).encode() + b"\n")

    chance = random.Random(seed)
    while True:
        user, name = chance.randrange(USERS), f"{os.getpid()}-{os.urandom(6).hex()}"
        seconds = chance.uniform(0.5, 3) if chance.random() < 0.02 else chance.uniform(0.01, 0.05)
        try:
            with locks.hold(("KR", user)) as lease:
                note("read", user=user, fence=lease.fence)
                valid_until, end = 0, time.monotonic() + seconds
                while (now := time.monotonic()) < end:
                    valid_until = now if lease.locked else valid_until
                    time.sleep(0.01)
                note("write", valid_until=valid_until)
            held = lease._acquisition
            in_time = held.request.token not in unanswered and time.monotonic() < held.lasts_until
            port = held.server.rpartition(":")[2]  # each worker has a host of its own
            note("left", lost=lease.lost, answered=in_time, granted_by=port)
        except (LockBusy, LockUnavailable) as error:
            note("refused", error=str(error))
        time.sleep(chance.uniform(0, 0.05))


def break_the_lock():
    """A holder that counts on more than Redis gave it."""
    acquisition.margin = lambda seconds: -4 * seconds
    acquisition.Acquisition.lose = lose_by_the_clock_alone


def lose_by_the_clock_alone(self, reason, *step, lose=acquisition.Acquisition.lose):
    if reason is not acquisition.Loss.TAKEN:
        lose(self, reason, *step)


def note_unanswered(self, work, put=releaser._Background.put):
    unanswered.add(work.request.token)
    put(self, work)


def main(kind, ports, host, replicas, history_path, seed, is_broken):
    logging.disable()
    quorum_store.QUARANTINE = SETTINGS["lease"]  # as the two are by default
    releaser._Background.put = note_unanswered
    if is_broken:
        break_the_lock()
    locks = UserLock(target_of(kind, ports, host), replicas=replicas, **SETTINGS)
    history = os.open(history_path, os.O_WRONLY | os.O_APPEND)

    def crash(failure):
        sys.__excepthook__(failure.exc_type, failure.exc_value, failure.exc_traceback)
        os._exit(1)

    threading.excepthook = crash
    for number in range(REQUESTS):
        threading.Thread(target=serve, args=(locks, history, f"{seed}/{number}")).start()
    parent = os.getppid()
    print("ready", flush=True)
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
