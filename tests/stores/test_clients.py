"""The ways to name a server, and set-ups that are wrong."""

import tempfile
from pathlib import Path

import pytest
import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from tests.support import KEY, USER, certificate_in, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.checks import RIGHTS, assert_never_fails_open, assert_works, url_with_rights
from tests.support.server import free_port
from userlock import Decision, LockUnavailable, LockUsageError


@pytest.mark.parametrize(
    "settings",
    [
        {"protocol": 2, "decode_responses": True, "encoding": "utf-16"},
        {"protocol": 3, "client_name": "shop", "db": 3, "health_check_interval": 1},
        {"socket_timeout": 0.0001, "socket_connect_timeout": 5, "max_connections": 1},
    ],
    ids=str,
)
def test_a_users_own_client(server, connect, settings):
    client = server.new_client(**settings)
    before = dict(client.connection_pool.connection_kwargs)
    assert_works(connect(client))
    assert client.connection_pool.connection_kwargs == before


def test_a_users_pool_is_neither_used_nor_closed(server, connect):
    pool = redis.BlockingConnectionPool.from_url(server.url, max_connections=1)
    client = redis.Redis(connection_pool=pool, single_connection_client=True)
    connection_id = client.client_id()
    with connect(client) as locks, locks.hold(USER):
        assert client.exists(KEY)
    assert client.client_id() == connection_id
    client.close()
    pool.disconnect()


def test_a_clients_patience_is_not_the_locks(own_server, connect):
    patient = own_server.new_client(socket_timeout=None, retry=Retry(ConstantBackoff(60), 10))
    own_server.freeze()
    for target in (patient, own_server.url + "?socket_timeout=600&retry_on_timeout=true"):
        with pytest.raises(LockUnavailable):
            Task(visit, connect(target, redis_timeout=0.1)).result()
    own_server.thaw()


def test_a_url_and_a_client_for_one_address_have_one_owner(server, connect):
    with connect(server.url).hold(USER) as lease:
        assert connect(server.new_client()).current() is lease
        assert connect(server.url.removesuffix("/0")).current() is lease
        assert visit(connect(server.new_client(db=1)), wait=0).fence != lease.fence


def test_unix_socket(start_server, connect):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        path = Path(folder, "redis.sock")
        start_server("--unixsocket", path)
        assert_works(connect(f"unix://{path}?db=2"))
        assert visit(connect(redis.Redis(unix_socket_path=str(path)))).fence


def test_tls(start_server, connect, tmp_path):
    certificate, port = certificate_in(tmp_path), free_port()
    files = ["--tls-cert-file", certificate, "--tls-key-file", certificate]
    server = start_server("--tls-port", port, "--tls-auth-clients", "no", *files)
    url = f"rediss://127.0.0.1:{port}"
    assert_works(connect(f"{url}?ssl_ca_certs={certificate}", redis_timeout=10))
    locks = connect(f"valkeys://127.0.0.1:{port}?ssl_ca_certs={certificate}", redis_timeout=10)
    # Each writes while another reads, which TLS allows only one at a time.
    crowd = [Task(lambda n=n: [visit(locks, ("KR", n)) for _ in range(50)]) for n in range(8)]
    assert all(lease.fence and not lease.lost for each in crowd for lease in each.result())
    assert_never_fails_open(connect(url, redis_timeout=10), "certificate")
    assert_never_fails_open(connect(f"{url}?ssl_ca_certs={tmp_path}/missing.pem"), "TLS")

    server.client.config_set("tls-auth-clients", "yes")
    without_certificate = connect(f"{url}?ssl_ca_certs={certificate}", redis_timeout=10, wait=0)
    for _ in range(8):  # which error it is depends on whether the alert or the hang-up comes first
        with pytest.raises((LockUsageError, LockUnavailable), match="certificate"):
            visit(without_certificate, on_unavailable=Decision.FAIL_OPEN)


def test_passwords(start_server, connect, caplog):
    server = start_server("--requirepass", "p@ss/word")
    assert_works(connect(server.url.replace("//", "//:p%40ss%2Fword@")))
    assert_never_fails_open(connect(server.url.replace("//", "//:hunter2@")), "password")
    assert_never_fails_open(connect(server.url), "password")
    assert "hunter2" not in caplog.text


def test_a_server_that_quotes_the_password_back(start_server, connect):
    server = start_server("--rename-command", "AUTH", "")
    assert_never_fails_open(connect(server.url.replace("//", "//:hunter2@")), "unknown command")


def test_a_failing_credential_provider_cannot_spoil_finished_work(start_server, connect):
    server = start_server("--requirepass", "secret")
    passwords = ["secret"]

    class Vault(redis.CredentialProvider):
        def get_credentials(self):
            return (passwords.pop(),)

    locks = connect(server.new_client(credential_provider=Vault()))
    with server.new_client(password="secret") as admin, locks.hold(USER):
        admin.client_kill_filter(_type="normal", skipme=True)
    assert_never_fails_open(locks, "credential provider")


def test_a_missing_database(server, connect):
    assert_never_fails_open(connect(server.new_client(db=99)), "DB index")


def test_the_documented_rights_are_enough(own_server, connect):
    assert_works(connect(url_with_rights(own_server, RIGHTS)))
    assert own_server.client.acl_log() == []


def test_an_acl_without_channels_costs_only_latency(own_server, connect):
    assert_works(connect(url_with_rights(own_server, f"{RIGHTS} resetchannels")))
    assert own_server.listeners() == 0


@pytest.mark.parametrize("denied", ["-evalsha", "-set", "-get", "resetkeys ~other:*"])
def test_a_refused_permission_is_no_outage_and_no_holder(own_server, connect, denied):
    if denied == "-get":  # a free key is never read
        own_server.client.mset({KEY: 1, **{f"GlobalUserLock:US:{n}": 1 for n in range(12)}})
    assert_never_fails_open(connect(url_with_rights(own_server, f"{RIGHTS} {denied}")), "ACL")


def test_a_server_out_of_connections_is_no_outage(own_server, connect):
    own_server.client.config_set("maxclients", 1)
    locks = connect(own_server.url, on_unavailable=Decision.FAIL_OPEN)
    for request in [Task(visit, locks, ("KR", number), wait=0) for number in range(30)]:
        with pytest.raises(LockUnavailable, match="max number of clients"):
            request.result()
    rejected = own_server.client.info("stats")["rejected_connections"]
    patient = Task(visit, locks)
    until(lambda: own_server.client.info("stats")["rejected_connections"] > rejected)
    own_server.client.config_set("maxclients", 100)
    assert not patient.result().degraded


def test_a_client_without_a_socket_still_works(connect):
    """Users' own tests may give one. It is the connection class that is tested here."""
    locks = connect(pytest.importorskip("fakeredis").FakeRedis())
    with Holder(locks):
        waiter = Task(visit, locks)
        until_queued(locks)
    assert waiter.result().fence
