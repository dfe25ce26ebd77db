"""The set-ups under test, and the faults of their servers. A fault lasts for its `with` block."""

import time
from contextlib import contextmanager

from tests.support import until
from tests.support.fleets import (
    SERVICE,
    ClusterFleet,
    Fleet,
    SentinelFleet,
    cut_replication,
    follow,
    is_synced,
    mend_replication,
    role_of,
)

from .worker import SETTINGS, USERS

DETECTION_MS = 500
LAG = 0.3


class OneServer:
    kind = "server"
    replicas = 0
    faults = ("kill", "freeze", "restart")

    def __init__(self, folder):
        self.fleet = self._new_fleet(folder)

    def entry_points(self):
        return self.fleet.servers

    def victim(self, chance):
        return chance.choice(self.fleet.primaries())

    def settle(self):
        """Wait until the next fault would be the only one."""

    @contextmanager
    def kill(self, server):
        server.stop()
        yield
        self._bring_back(server)

    @contextmanager
    def freeze(self, server):
        server.freeze()
        yield
        server.thaw()

    @contextmanager
    def restart(self, server):
        """Empty, and too quickly for a failover."""
        self._restart_empty(server)
        yield

    def _new_fleet(self, folder):
        return Fleet(folder, 1)

    def _bring_back(self, server):
        server.start()

    def _restart_empty(self, server):
        server.stop()
        (server.folder / "dump.rdb").unlink(missing_ok=True)  # left by a replica's first sync
        server.start()


class ThreeVoters(OneServer):
    kind = "quorum"

    def settle(self):
        ages = (server.client.info()["uptime_in_seconds"] for server in self.fleet.servers)
        time.sleep(max(0, SETTINGS["lease"] + 1.5 - min(ages)))

    def _new_fleet(self, folder):
        return Fleet(folder, 3)


class Sentinels(OneServer):
    kind = "sentinel"
    faults = (*OneServer.faults, "lagging_failover", "split_brain")

    def entry_points(self):
        return self.fleet.sentinels

    def settle(self):
        """Sentinel would do this by itself, in some 10 s."""

        def is_whole():
            states = [each.client.sentinel_master(SERVICE) for each in self.fleet.sentinels]
            if len({(state["port"], state["flags"]) for state in states}) > 1:
                return False
            primary = self.fleet.primary()
            if states[0]["flags"] != "master" or role_of(primary) != "master":
                return False
            for server in self.fleet.servers:
                following = server.client.info("replication").get("master_port")
                if server is not primary and following != primary.port:
                    follow(server, primary)
            return all(server is primary or is_synced(server) for server in self.fleet.servers)

        until(is_whole, patience=90)

    @contextmanager
    def lagging_failover(self, primary):
        cut_replication(primary)
        time.sleep(LAG)
        with self.kill(primary):
            yield

    @contextmanager
    def split_brain(self, primary):
        """A replica that lags is promoted, and the old primary goes on taking writes."""
        cut_replication(primary)
        time.sleep(LAG)
        self.fleet.fail_over()
        yield
        mend_replication(primary)

    def _new_fleet(self, folder):
        return SentinelFleet(folder, replicas=2, sentinels=3, down_after=DETECTION_MS)

    def _bring_back(self, server):
        until(lambda: self.fleet.primary() is not server, patience=90)
        server.start("--replicaof", *self.fleet.primary().address)


class ConfirmedSentinels(Sentinels):
    replicas = 1


class Shards(OneServer):
    kind = "cluster"
    faults = (*OneServer.faults, "lagging_failover", "migration")

    def victim(self, chance):
        self._key = f"GlobalUserLock:KR:{chance.randrange(USERS)}"
        return self.fleet.owner_of(self._key)

    def settle(self):
        until(self.fleet.is_whole, patience=90)

    lagging_failover = Sentinels.lagging_failover

    @contextmanager
    def migration(self, _):
        for _ in self.fleet.migration(self._key):
            time.sleep(0.05)
        yield

    def _new_fleet(self, folder):
        return ClusterFleet(folder, node_timeout=DETECTION_MS)

    def _bring_back(self, server):
        witness = next(each for each in self.fleet.servers if each is not server)
        until(lambda: self.fleet.owner_of(self._key, witness) is not server, patience=90)
        server.start()


SETUPS = {
    "one server": OneServer,
    "Sentinel": Sentinels,
    "Sentinel, replicas=1": ConfirmedSentinels,
    "Cluster": Shards,
    "Quorum": ThreeVoters,
}
