"""Sentinel, Cluster and Quorum over TLS."""

import pytest
import redis

from tests.support import certificate_in, until
from tests.support.actors import visit
from tests.support.checks import assert_never_fails_open, assert_works
from tests.support.fleets import cluster
from tests.support.server import RedisServer, free_port


@pytest.fixture
def certificate(tmp_path):
    return certificate_in(tmp_path)


@pytest.fixture
def tls(certificate):
    """A server's arguments, and its TLS port."""

    def settings():
        port, files = free_port(), ["--tls-cert-file", certificate, "--tls-key-file", certificate]
        return [
            "--tls-port",
            port,
            *files,
            "--tls-ca-cert-file",
            certificate,
            "--tls-auth-clients",
            "no",
        ], port

    return settings


def test_sentinel(start_server, tls, certificate, connect, tmp_path):
    (for_primary, primary), (for_sentinel, port) = tls(), tls()
    start_server(*for_primary)
    config = tmp_path / "sentinel.conf"
    config.write_text(f"sentinel monitor locks 127.0.0.1 {primary} 1\n")
    sentinel = RedisServer(
        tmp_path, "--sentinel", *for_sentinel, "--tls-replication", "yes", config=config
    )
    try:
        url, trust = (
            f"rediss+sentinel://127.0.0.1:{port}/locks",
            {"ssl": True, "ssl_ca_certs": certificate},
        )
        assert_works(connect(f"{url}?ssl_ca_certs={certificate}", redis_timeout=20))
        client = redis.Sentinel([("127.0.0.1", port)], sentinel_kwargs=trust, **trust)
        assert visit(connect(client.master_for("locks"), redis_timeout=20)).fence
        assert_never_fails_open(connect(url, redis_timeout=20), "certificate")
    finally:
        sentinel.stop()


def test_cluster(start_server, tls, certificate, connect):
    arguments, port = tls()
    node = start_server(*arguments, "--cluster-enabled", "yes", "--tls-cluster", "yes")
    node.client.config_set("cluster-announce-ip", "127.0.0.1")
    cluster(node, "ADDSLOTS", *range(16384))
    until(lambda: b"cluster_state:ok" in cluster(node, "INFO"))
    url = f"rediss+cluster://127.0.0.1:{port}"
    assert_works(connect(f"{url}?ssl_ca_certs={certificate}", redis_timeout=20))
    with redis.RedisCluster("127.0.0.1", port, ssl=True, ssl_ca_certs=certificate) as client:
        assert visit(connect(client, redis_timeout=20)).fence
    assert_never_fails_open(connect(url, redis_timeout=20), "certificate")


def test_quorum(start_server, tls, certificate, connect):
    nodes = [tls() for _ in range(3)]
    for arguments, _ in nodes:
        start_server(*arguments)
    url = "rediss+quorum://" + ",".join(f"127.0.0.1:{port}" for _, port in nodes)
    assert visit(connect(f"{url}?ssl_ca_certs={certificate}", redis_timeout=20)).user
    assert_never_fails_open(connect(url, redis_timeout=20), "certificate")
