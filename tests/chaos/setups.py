"""The set-ups under test, and the faults of their Redis servers.

A fault is given a primary, and `aim`, which returns once a slow request holds a lock on it.
"""

import time
from contextlib import suppress

from redis import ResponseError

from tests.support.fleets import (
    SERVICE,
    ClusterFleet,
    Fleet,
    SentinelFleet,
    cluster,
    cut_replication,
    is_synced,
    mend_replication,
    role_of,
)
from tests.support.server import free_port

from .settings import DETECTION_MS, GRACE, LOCK, LONG_FAULT
from .waiting import wait_for

LAG = 0.3
LONGEST_LAG = 2  # Sentinel never promotes a replica that was cut off for 10 detection times
AFTER_FAILOVER = 0.5  # for how long both primaries can be reached


class OneServer:
    kind = "server"
    faults = ("kill", "freeze", "restart")
    replicas = 0  # that must confirm
    followers = 0  # the replicas that each primary has
    is_mixed = False

    def __init__(self, folder, network):
        self._network = network
        self.fleet = self._new_fleet(folder)

    def entry_points(self):
        return self.fleet.servers

    def primary_of(self, user):
        return self.fleet.primaries()[0]

    def settle(self):
        """Wait until the next fault would be the only one."""

    def failovers(self):
        """How many there have been so far, whether or not a fault asked for them."""
        return 0

    def kill(self, server, aim):
        aim()
        server.stop()
        self._bring_back(server)

    def freeze(self, server, aim):
        aim()
        server.freeze()
        time.sleep(LONG_FAULT)
        server.thaw()

    def restart(self, server, aim):
        """Empty, and too quickly for a failover."""
        aim()
        server.stop()
        (server.folder / "dump.rdb").unlink(missing_ok=True)  # left by a replica's first sync
        server.start()

    def _new_fleet(self, folder):
        return Fleet(folder, 1)

    def _bring_back(self, server):
        time.sleep(LOCK["lease"] / 2)
        server.start()


class MixedFleet(OneServer):
    is_mixed = True


class ThreeVoters(OneServer):
    kind = "quorum"

    def primary_of(self, user):
        return self.fleet.servers[user % 3]

    def settle(self):
        def is_out_of_quarantine(server):  # Redis counts its age in whole seconds
            return server.client.info("server")["uptime_in_seconds"] > GRACE + 1

        wait_for("the quarantine", lambda: all(map(is_out_of_quarantine, self.fleet.servers)))

    def _new_fleet(self, folder):
        return Fleet(folder, 3)


class Replicated(OneServer):
    def lagging_failover(self, primary, aim):
        self._lag(primary, aim)
        primary.stop()
        self._bring_back(primary)

    def quick_failover(self, primary, aim):
        """As the last, but a replica is promoted at once, while the holder's lease still lasts."""
        self._lag(primary, aim)
        self._kill_and_promote(primary)
        self._bring_back(primary)

    def _lag(self, primary, aim):
        if self.replicas:  # once they lag, nothing is granted
            aim()
        cut_replication(primary)
        if not self.replicas:  # so that no replica has this grant
            aim(at_most=LONGEST_LAG)
        time.sleep(LAG)


class Sentinels(Replicated):
    kind = "sentinel"
    faults = (
        *OneServer.faults,
        *("lagging_failover", "quick_failover", "lagging_replica"),
        *("split_brain", "sentinel_partition"),
    )
    followers = 2

    def entry_points(self):
        return self.fleet.sentinels

    def settle(self):
        """Sentinel would do this by itself, in some 10 s."""

        def is_whole():
            states = [each.client.sentinel_master(SERVICE) for each in self.fleet.sentinels]
            primary = self.fleet.primary()
            if {(state["port"], state["flags"]) for state in states} != {(primary.port, "master")}:
                return False
            if role_of(primary) != "master":
                return False
            for server in (replicas := [s for s in self.fleet.servers if s is not primary]):
                if server.client.info("replication").get("master_port") != primary.port:
                    server.client.replicaof(*primary.address)
            return all(map(is_synced, replicas))

        wait_for("the sentinels to agree", is_whole)

    def failovers(self):
        return sum(each.log().count(b"+promoted-slave") for each in self.fleet.sentinels)

    def lagging_replica(self, primary, aim):
        """One replica falls behind while the other keeps up, and then the primary is killed."""
        slow = next(each for each in self.fleet.servers if each is not primary)
        slow.client.config_set("masterauth", "wrong")
        slow.client.client_kill_filter(_type="master")
        aim()
        time.sleep(LAG)
        primary.stop()
        slow.client.config_set("masterauth", "")
        self._bring_back(primary)

    def split_brain(self, primary, aim):
        """A replica that lags is promoted, and the old primary goes on taking writes."""
        self._lag(primary, aim)
        new = self.fleet.fail_over()
        time.sleep(AFTER_FAILOVER)
        primary.client.replicaof(*new.address)
        mend_replication(primary)

    def sentinel_partition(self, primary, aim):
        """The sentinels lose the primary, and one worker on its side loses the sentinels."""
        host = aim()
        self._network.cut = {(host, sentinel.port) for sentinel in self.fleet.sentinels}
        # To a sentinel, a primary that refuses its every command is as gone as a silent one.
        primary.client.execute_command("ACL", "SETUSER", "sentinel", "-@all")
        primary.client.execute_command("CLIENT", "KILL", "USER", "sentinel")
        self._wait_for_failover(primary)
        time.sleep(LONG_FAULT)  # so that the old primary forgets those who have moved on
        primary.client.execute_command("ACL", "SETUSER", "sentinel", "+@all")
        self._network.cut = set()

    def _new_fleet(self, folder):
        return _SentinelsWithLogin(folder)

    def _kill_and_promote(self, primary):
        primary.stop()
        self.fleet.fail_over(primary)

    def _wait_for_failover(self, primary):
        wait_for("a failover", lambda: self.fleet.primary() is not primary)

    def _bring_back(self, server):
        self._wait_for_failover(server)
        server.start("--replicaof", *self.fleet.primary().address)


class _SentinelsWithLogin(SentinelFleet):
    def __init__(self, folder):
        user = ["--user", "sentinel", "on", "nopass", "~*", "&*", "+@all"]
        super().__init__(folder, replicas=2, sentinels=3, down_after=DETECTION_MS, arguments=user)

    def _form(self):
        super()._form()
        for sentinel in self.sentinels:
            login = ("auth-user", "sentinel", "auth-pass", "any")
            sentinel.client.execute_command("SENTINEL", "SET", SERVICE, *login)
            # After a failover it reconnects only once in this period. If that is longer than
            # the detection time, it takes the new primary for dead, and fails over again.
            with suppress(ResponseError):  # before Redis 7
                sentinel.client.execute_command("SENTINEL", "DEBUG", "ping-period", 300)
        for server in self.servers:  # so that they log in, whatever their version
            server.client.client_kill_filter(_type="normal", skipme=True)


class ConfirmedSentinels(Sentinels):
    replicas = 1


class Shards(Replicated):
    kind = "cluster"
    faults = (*OneServer.faults, "lagging_failover", "quick_failover", "bus_partition", "migration")
    followers = 1
    _primaries, _failovers = None, 0

    def primary_of(self, user):
        self._key = f"GlobalUserLock:KR:{user}"
        return self.fleet.owner_of(self._key)

    def settle(self):
        wait_for("the cluster to be whole", self.fleet.is_whole)

    def failovers(self):
        before, self._primaries = self._primaries, set(self.fleet.primaries())
        self._failovers += len(self._primaries - before) if before else 0
        return self._failovers

    def bus_partition(self, primary, aim):
        """A primary loses every other node, and the workers still reach it."""
        relays = {server: free_port() for server in self.fleet.servers}
        for server, port in relays.items():
            self._network.relay_bus(port, server.port)
        self._move_bus(relays)
        self._lag(primary, aim)
        pairs = {(primary.port, each.port) for each in self.fleet.servers}
        self._network.cut = pairs | {pair[::-1] for pair in pairs}
        self._wait_for_failover(primary)
        time.sleep(AFTER_FAILOVER)
        self._network.cut = set()
        mend_replication(primary)
        self._move_bus({server: server.port + 10_000 for server in self.fleet.servers})

    def migration(self, _, aim):
        aim()
        for _ in self.fleet.migration(self._key):
            time.sleep(0.1)

    def _new_fleet(self, folder):
        return ClusterFleet(folder, node_timeout=DETECTION_MS)

    def _kill_and_promote(self, primary):
        primary.stop()
        (replica,) = [
            each
            for each in self.fleet.servers
            if each is not primary
            and each.client.info("replication").get("master_port") == primary.port
        ]
        cluster(replica, "FAILOVER", "TAKEOVER")

    def _move_bus(self, ports):
        """The relays carry it only for this fault, as they can't keep up with it under load."""

        def knows_them(server):
            nodes = cluster(server, "NODES")
            return all(f":{each.port}@{port}".encode() in nodes for each, port in ports.items())

        for server, port in ports.items():
            server.client.config_set("cluster-announce-bus-port", port)
        wait_for("the bus to move", lambda: all(map(knows_them, ports)))

    def _wait_for_failover(self, primary):
        witness = next(each for each in self.fleet.servers if each is not primary)
        wait_for("a failover", lambda: self.fleet.owner_of(self._key, witness) is not primary)

    def _bring_back(self, server):
        self._wait_for_failover(server)
        server.start()


class ConfirmedShards(Shards):
    replicas = 1


SETUPS = {
    "sentinel": ("Sentinel", Sentinels),
    "sentinel-confirmed": ("Sentinel, `replicas=1`", ConfirmedSentinels),
    "cluster": ("Cluster", Shards),
    "cluster-confirmed": ("Cluster, `replicas=1`", ConfirmedShards),
    "quorum": ("`Quorum` of three", ThreeVoters),
    "server": ("One server", OneServer),
    "mixed": ("One server, beside 0.2", MixedFleet),
}
