"""Random scopes on random users and pairs until told to stop. Logs each entry and exit."""

import json
import os
import random
import threading
import time

from talk import arguments, listen, say

from userlock import LockBusy, UserLock

url, seed, log_path, lease, wait = arguments
locks = UserLock(url, region="KR", lease=lease, wait=wait)
log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
stopped = threading.Event()


def record(*event):
    os.write(log, json.dumps(event).encode() + b"\n")  # one append, so the file orders events


def work(number):
    dice = random.Random(f"{seed}/{number}")
    name = [os.getpid(), number]
    while not stopped.is_set():
        users = dice.sample(range(3), dice.choice([1, 1, 2]))
        resources = dice.choice([None, dice.sample("abc", 1), dice.sample("abc", 2)])
        shared = dice.random() < 0.4
        try:
            with locks.hold_all(*users, resources=resources, shared=shared) as leases:
                record("enter", name, users, resources, shared)
                time.sleep(dice.random() * 0.003)
                record("exit", name)
            if any(each.lost for each in leases):
                record("lost", name)
        except LockBusy:
            record("busy", name)


say("ready")
threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
for thread in threads:
    thread.start()
listen()
stopped.set()
for thread in threads:
    thread.join()
