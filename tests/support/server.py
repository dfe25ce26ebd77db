import fcntl
import os
import random
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from . import until

# A stopped server will want its port back, so a port stays reserved until this process ends. The
# set keeps it from this process, and a lock on that byte of the file from tests that run beside it.
_given_out = set()
_reservations = Path(tempfile.gettempdir(), f"userlock-test-ports-{os.getuid()}").open("ab")  # noqa: SIM115


def free_port(choices=range(10_000, 20_000)):
    """One below the system's ephemeral range, so that nothing takes it while its server is down.

    That also leaves room for a cluster bus, 10,000 higher.
    """
    for port in random.Random().sample(choices, len(choices)):
        with suppress(OSError):
            if port not in _given_out:
                # This comes first, as even the trial below could keep the owner from binding.
                fcntl.lockf(_reservations, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
                _given_out.add(port)
                socket.create_server(("127.0.0.1", port)).close()
                return port
    raise LookupError("every port is taken")


@cache
def _backdating_library():
    """The folder comes along, since it is deleted once nothing refers to it."""
    folder = tempfile.TemporaryDirectory(prefix="userlock-tests-")
    source, library = Path(__file__).with_name("backdate.c"), Path(folder.name, "backdate.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return folder, str(library)


class RedisServer:
    """A real server on a free loopback port. REDIS_SERVER names another build to test against.

    At first it seems to have been up for a day, and so causes no grace and no quarantine.
    After a restart it is as young as it really is.
    """

    def __init__(self, folder, *arguments, port=None, config=None):
        self.folder = folder
        self.port = port or free_port()
        self.address = ("127.0.0.1", self.port)
        self.endpoint = f"127.0.0.1:{self.port}"
        self._config = [config] if config else []
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = self.new_client()
        self._arguments = [str(argument) for argument in arguments]
        self._log = folder / f"redis-{self.port}.log"
        self.start(is_old=not config)

    def new_client(self, **settings):
        settings = {"retry": Retry(NoBackoff(), 1), **settings}
        return redis.Redis("127.0.0.1", self.port, **settings)

    def start(self, *more, ready=b"Ready to accept", is_old=False):
        command = [os.environ.get("REDIS_SERVER", "redis-server"), *self._config]
        command += ["--bind", "127.0.0.1", "--port", str(self.port), *self._arguments]
        if "--sentinel" in command:
            ready = b"+monitor"
        else:
            command += ["--save", "", *map(str, more)]
        with self._log.open("wb") as output:
            env = {**os.environ, "LD_PRELOAD": _backdating_library()[1]} if is_old else None
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=output, env=env)
        self.pid = self._process.pid
        until(lambda: ready in self.log() or self._process.poll() is not None)
        assert self._process.poll() is None, self.log()

    def log(self):
        return self._log.read_bytes()

    def stop(self):
        self._process.kill()
        self._process.wait()
        self.client.close()

    def promote(self, *, hang_up=True):
        """It becomes a new primary, and keeps its data."""
        # Not of itself: its own late request to sync would wipe the trace of the promotion.
        self.client.replicaof("127.0.0.1", free_port())
        self.client.replicaof("NO", "ONE")
        if hang_up:
            self.client.client_kill_filter(_type="normal", skipme=True)

    def restart(self, *more):
        self.stop()
        self.start(*more)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        state = ["ps", "-o", "state=", "-p", str(self.pid)]
        until(lambda: subprocess.check_output(state).startswith(b"T"))

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def connections_made(self):
        return self.client.info("stats")["total_connections_received"]

    def other_clients(self):
        return self.client.info("clients")["connected_clients"] - 1

    def calls(self, command):
        return self.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)

    def listeners(self):
        return len(self.client.pubsub_channels("userlock:*"))
