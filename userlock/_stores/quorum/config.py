"""`Quorum`: the servers that vote."""

import re
from collections.abc import Iterable

from redis import Redis

from ..._errors import LockUsageError
from ..._options import Seconds, check_seconds
from ..redis.transport.server import Server
from ..redis.transport.targets import servers_of
from ..redis.transport.urls import several_in


class Quorum:
    """An odd number (3 or more) of independent Redis servers, to give to `UserLock`.

    A server that has just started may have forgotten a lock, so it has no vote for `quarantine`
    seconds, which by default are the lock's `grace`. See docs/redis.md.
    """

    def __init__(
        self, nodes: "Iterable[str | Redis]", *, quarantine: Seconds | None = None
    ) -> None:
        if isinstance(nodes, str | Redis) or not isinstance(nodes, Iterable):
            raise LockUsageError("Quorum needs a list of URLs or redis.Redis clients")
        self._nodes = [node.strip() if isinstance(node, str) else node for node in nodes]
        if len(self._nodes) < 3 or len(self._nodes) % 2 == 0:
            raise LockUsageError(
                f"Quorum needs an odd number of servers, 3 or more, not {len(self._nodes)}"
            )
        self._quarantine = None if quarantine is None else check_seconds("quarantine", quarantine)
        self._endpoints = [server.endpoint for server in self._servers(timeout=1)]
        for endpoint in self._endpoints:
            if self._endpoints.count(endpoint) > 1:
                raise LockUsageError(f"Quorum needs independent servers, and has {endpoint} twice")

    def __repr__(self) -> str:
        return f"Quorum({', '.join(self._endpoints)})"

    def _servers(self, timeout: float) -> list[Server]:
        return [_one_server(node, timeout) for node in self._nodes]


def quorum_in(url: str) -> Quorum | None:
    """The `Quorum` of a redis+quorum:// URL."""
    several = several_in(url)
    if several is None or several.kind != "quorum":
        return None
    option = re.compile(r"(?<=[?&])quarantine=([^&]*)&?")
    given = option.search(url)
    return Quorum([option.sub("", each) for each in several.urls], quarantine=given and given[1])


def _one_server(node: object, timeout: float) -> Server:
    is_url = isinstance(node, str) and re.match(r"(?i)(rediss?|valkeys?|unix):", node)
    server = servers_of(node, timeout, replicas=0) if is_url or isinstance(node, Redis) else None
    if not isinstance(server, Server):
        raise LockUsageError(
            "each node of a Quorum is one server: a redis://, rediss:// or unix:// URL, "
            "or a redis.Redis client without Sentinel"
        )
    return server
