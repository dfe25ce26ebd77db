"""Deployments of several real servers."""

import tempfile
from contextlib import suppress
from pathlib import Path

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from . import KEY, until
from .server import RedisServer, free_port

SERVICE = "locks"


def holding(nodes):
    return [node.client.exists(KEY) for node in nodes]


def until_all_hold(nodes):
    """A request to a quorum goes on at the majority, so one server may not have heard of it yet."""
    until(lambda: all(holding(nodes)))


class Fleet:
    """Independent servers."""

    def __init__(self, folder, size=0, arguments=()):
        self.servers = []
        self._folder = folder
        self._arguments = ["--repl-diskless-sync-delay", 0, *arguments]
        self._everything = []
        self.servers += [self._start() for _ in range(size)]

    @property
    def url(self):
        if len(self.servers) == 1:
            return self.servers[0].url
        return f"redis+quorum://{endpoints_of(self.servers)}"

    def primaries(self):
        return self.servers

    def __enter__(self):
        try:
            self._form()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for server in self._everything:
            server.stop()

    def _form(self):
        pass

    def _start(self, *arguments):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        self._everything.append(RedisServer(folder, *self._arguments, *arguments))
        return self._everything[-1]


class SentinelFleet(Fleet):
    def __init__(self, folder, *, replicas=1, sentinels=1, down_after=30_000, arguments=()):
        super().__init__(folder, 1 + replicas, arguments)
        self.sentinels = []
        self._sentinel_count = sentinels
        self._down_after = down_after

    @property
    def url(self):
        return f"redis+sentinel://{endpoints_of(self.sentinels)}/{SERVICE}"

    def new_client(self, **settings):
        sentinel = redis.Sentinel([each.address for each in self.sentinels], **settings)
        return sentinel.master_for(SERVICE)

    def primaries(self):
        return [self.primary()]

    def primary(self):
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE)
        _, port = self.sentinels[-1].client.execute_command(*question)
        return next(server for server in self.servers if server.port == int(port))

    def fail_over(self, old=None):
        """Returns the new primary. The old one takes writes until a sentinel gets round to it."""
        old, sentinel = old or self.primary(), self.sentinels[-1].client

        def new_primary():
            state = sentinel.sentinel_masters()[SERVICE]
            # A sentinel gives up a failover that takes too long, so it may need asking again.
            if state["port"] == old.port and "failover_in_progress" not in state["flags"]:
                with suppress(redis.ResponseError):  # it has yet to hear from a replica
                    sentinel.execute_command("SENTINEL", "FAILOVER", SERVICE)
            return (new := self.primary()) is not old and new

        return until(new_primary)

    def _form(self):
        first, *replicas = self.servers
        for replica in replicas:
            follow(replica, first)
        ports = [free_port() for _ in range(self._sentinel_count)]
        for port in ports:
            lines = [
                f"myid {port:040}",
                f"monitor {SERVICE} 127.0.0.1 {first.port} {len(ports) // 2 + 1}",
                f"down-after-milliseconds {SERVICE} {self._down_after}",
                f"failover-timeout {SERVICE} 2000",
                *[f"known-replica {SERVICE} 127.0.0.1 {each.port}" for each in replicas],
                *[f"known-sentinel {SERVICE} 127.0.0.1 {p} {p:040}" for p in ports if p != port],
            ]
            config = self._folder / f"sentinel-{port}.conf"
            config.write_text("".join(f"sentinel {line}\n" for line in lines))
            self._everything.append(
                RedisServer(self._folder, "--sentinel", port=port, config=config)
            )
            self.sentinels.append(self._everything[-1])


class ClusterFleet(Fleet):
    """Three shards. One that is down leaves the others up."""

    def __init__(self, folder, *, replicas=1, node_timeout=30_000, arguments=()):
        settings = ["--cluster-enabled", "yes", "--cluster-node-timeout", node_timeout]
        settings += [
            "--cluster-require-full-coverage",
            "no",
            "--cluster-replica-validity-factor",
            0,
        ]
        settings += ["--cluster-allow-replica-migration", "no", "--repl-ping-replica-period", 1]
        super().__init__(folder, 3 * (1 + replicas), [*settings, *arguments])

    @property
    def url(self):
        return f"redis+cluster://{endpoints_of(self.servers[:3])}"

    def new_client(self, **settings):
        return redis.RedisCluster(*self.servers[0].address, **settings)

    def primaries(self):
        return [server for server in self.servers if role_of(server) == "master"]

    def owner_of(self, key, asking=None):
        slot = key_slot(key.encode())
        ranges = (asking or self.servers[0]).client.execute_command("CLUSTER", "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(server for server in self.servers if server.port == port)

    def replica_of(self, primary):
        port = primary.client.info("replication")["slave0"]["port"]
        return next(server for server in self.servers if server.port == port)

    def migration(self, key):
        """Moves the key's slot to another shard. It pauses once opened, and once emptied."""
        slot, source = key_slot(key.encode()), self.owner_of(key)
        target = next(each for each in self.primaries() if each is not source)
        cluster(target, "SETSLOT", slot, "IMPORTING", cluster(source, "MYID"))
        cluster(source, "SETSLOT", slot, "MIGRATING", cluster(target, "MYID"))
        yield target
        while keys := cluster(source, "GETKEYSINSLOT", slot, 2):
            source.client.migrate(*target.address, keys, 0, 5000)
        yield target
        for each in dict.fromkeys([target, source, *self.primaries()]):
            cluster(each, "SETSLOT", slot, "NODE", cluster(target, "MYID"))
        until(lambda: all(self.owner_of(key, each) is target for each in self.primaries()))

    def is_whole(self):
        def view_of(server):
            ranges = server.client.execute_command("CLUSTER", "SLOTS")
            return sorted((first, [node[1] for node in nodes]) for first, _, *nodes in ranges)

        views = [view_of(server) for server in self.servers]
        return (
            all(b"cluster_state:ok" in cluster(server, "INFO") for server in self.servers)
            and all(b"fail" not in cluster(server, "NODES") for server in self.servers)
            and all(view == views[0] for view in views)
            and len({port for _, ports in views[0] for port in ports}) == len(self.servers)
            and all(role_of(server) == "master" or is_synced(server) for server in self.servers)
        )

    def _form(self):
        for number, server in enumerate(self.servers):
            cluster(server, "SET-CONFIG-EPOCH", number + 1)
        for number, server in enumerate(self.servers[:3]):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // 3 for n in (number, number + 1))
            cluster(server, "ADDSLOTS", *range(first, end))
        for number, server in enumerate(self.servers):
            for other in self.servers[:number]:
                cluster(server, "MEET", *other.address)
        for number, replica in enumerate(self.servers[3:]):
            name = cluster(self.servers[number % 3], "MYID")
            until(lambda replica=replica, name=name: name in cluster(replica, "NODES"))
            cluster(replica, "REPLICATE", name)
        # Gossip alone takes up to half the node timeout to spread who follows whom.
        timeout = self.servers[0].client.config_get("cluster-node-timeout")["cluster-node-timeout"]
        self._set_node_timeout(min(2000, int(timeout)))
        until(self.is_whole)
        self._set_node_timeout(timeout)

    def _set_node_timeout(self, milliseconds):
        for server in self.servers:
            server.client.config_set("cluster-node-timeout", milliseconds)


def cluster(server, *arguments):
    return server.client.execute_command("CLUSTER", *arguments)


def endpoints_of(servers):
    return ",".join(server.endpoint for server in servers)


def role_of(server):
    return server.client.info("replication")["role"]


def is_synced(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


def follow(replica, primary):
    replica.client.replicaof(*primary.address)
    until(lambda: is_synced(replica))
    until_replicated(primary)


def until_replicated(primary):
    """Wait until every connected replica has all that was written so far."""
    with primary.new_client(single_connection_client=True) as client:
        client.publish("userlock-tests", "a write for WAIT to count")
        until(lambda: client.wait(1, 50) >= max(1, client.info("replication")["connected_slaves"]))


def cut_replication(primary):
    """Its replicas fall behind from now on, and stay up."""
    primary.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    primary.client.execute_command("CLIENT", "KILL", "TYPE", "replica")


def mend_replication(primary):
    primary.client.execute_command("ACL", "SETUSER", "default", "+psync")  # SYNC sends no ACKs
