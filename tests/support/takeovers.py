"""The ways in which a primary that has forgotten the user's lock takes over.

Each is a context manager. It gives a URL, and a function that strikes once the lock is held.
"""

from contextlib import closing, contextmanager
from functools import partial

from . import KEY, until
from .fleets import ClusterFleet, Fleet, SentinelFleet, cluster, cut_replication, follow, role_of
from .proxy import Proxy

ENDLESS = 600  # a grace that outlasts a test


def restart_empty(server):
    server.stop()
    (server.folder / "dump.rdb").unlink(missing_ok=True)  # left by a replica's first sync
    server.start()


@contextmanager
def one_server_restarts(folder):
    with Fleet(folder, 1) as fleet:
        yield fleet.url, partial(restart_empty, *fleet.servers)


@contextmanager
def name_moves(folder, is_silent=False):
    with Fleet(folder, 2) as fleet, closing(Proxy(fleet.servers[0])) as name:
        old, new = fleet.servers
        follow(new, old)
        cut_replication(old)

        def strike():
            if is_silent:
                name.forget_connections()
            else:  # it keeps its connections, and its copy of the lock
                old.client.replicaof("127.0.0.1", old.port)
            new.client.replicaof("NO", "ONE")
            name.server = new

        yield name.url, strike


@contextmanager
def sentinels_primary_restarts(folder):
    with SentinelFleet(folder) as fleet:
        yield fleet.url, partial(restart_empty, fleet.primary())


@contextmanager
def sentinel_fails_over(folder, is_silent=False):
    with SentinelFleet(folder) as fleet:
        cut_replication(old := fleet.primary())

        def strike():
            (old.freeze if is_silent else old.stop)()
            fleet.fail_over()

        yield fleet.url, strike


@contextmanager
def shard_restarts(folder):
    with ClusterFleet(folder, replicas=0) as fleet:
        owner = fleet.owner_of(KEY)

        def strike():
            restart_empty(owner)
            until(lambda: b"cluster_state:ok" in cluster(owner, "INFO"))

        yield fleet.url, strike


@contextmanager
def shard_fails_over(folder, is_silent=False):
    with ClusterFleet(folder) as fleet:
        new = fleet.replica_of(old := fleet.owner_of(KEY))
        cut_replication(old)

        def strike():
            (old.freeze if is_silent else old.stop)()
            cluster(new, "FAILOVER", "TAKEOVER")
            until(lambda: role_of(new) == "master")

        yield fleet.url, strike


TAKEOVERS = {
    "one server restarts": one_server_restarts,
    "a name moves": name_moves,
    "a name moves, and the old primary is silent": partial(name_moves, is_silent=True),
    "Sentinel's primary restarts": sentinels_primary_restarts,
    "Sentinel fails over": sentinel_fails_over,
    "Sentinel fails over, and the old primary is silent": partial(
        sentinel_fails_over, is_silent=True
    ),
    "a shard restarts": shard_restarts,
    "a shard fails over": shard_fails_over,
    "a shard fails over, and the old primary is silent": partial(shard_fails_over, is_silent=True),
}


def has_grace_ended(server):
    """By the server's clock. A client that reads a reply late takes the grace to last longer."""
    seconds, microseconds = server.client.time()
    (marker,) = server.client.keys("*:grace")
    return seconds * 10**6 + microseconds >= int(server.client.get(marker).split()[-1])
