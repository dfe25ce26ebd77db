"""Servers, a faulty network and stand-in requests for the tests."""

import subprocess
import time

from gevent import monkey

from userlock._stores.tokens import Tokens
from userlock.testing import wait_until_queued

PATCHED = monkey.is_module_patched("socket")
USER = ("KR", 1024)
KEY = "GlobalUserLock:KR:1024"
OTHER = ("KR", 2048)
OTHER_KEY = "GlobalUserLock:KR:2048"
PATIENCE = 20
# For a test that needs a renewal. A busy machine can stall a thread for as long as a shorter lasts.
SHORT_LEASE = 1
PAST_A_LEASE = 1.2 * SHORT_LEASE


def until(condition, patience=PATIENCE):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return value


def throughout(seconds, condition):
    """Check that `condition()` stays true while a lease or a place could run out."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.01)


def until_queued(locks, count=1, user=USER):
    """Exactly so many, where `wait_until_queued` is content with more."""
    wait_until_queued(locks, user, count, timeout=PATIENCE)
    until(lambda: len(locks.inspect(user).waiters) == count)


def is_free(locks, user=USER):
    state = locks.inspect(user)
    return not state.holders and not state.waiters


def was_granted(lease):
    """Whether the store gave this lease. Its fence proves that, where the store has fences."""
    is_quorum = lease._manager.address.startswith("quorum")
    return bool(lease.user and not lease.degraded if is_quorum else lease.fence)


def as_another_process(locks):
    """To Redis, its requests now come from elsewhere, so wake-ups have to be published."""
    locks._manager()._tokens = Tokens()
    return locks


def certificate_in(folder):
    """A file with a key, and a certificate for 127.0.0.1 that is its own authority."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=127.0.0.1"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    both = folder / "both.pem"
    both.write_text((folder / "key.pem").read_text() + (folder / "cert.pem").read_text())
    return str(both)
