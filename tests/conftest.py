import gc
from contextlib import ExitStack
from uuid import uuid4

import pytest

from tests.support import PATCHED, until
from tests.support.actors import Program, visit
from tests.support.checks import assert_every_key_expires
from tests.support.fleets import ClusterFleet, Fleet, SentinelFleet
from tests.support.proxy import Proxy
from tests.support.server import RedisServer
from tests.support.threads import background_threads, started
from userlock import UserLock, _log
from userlock._acquisition.table import table
from userlock._acquisition.unfinished import unfinished
from userlock._runtime import native
from userlock._stores import memory
from userlock._stores.quorum import voter
from userlock._stores.waiters import waiters

# The command never runs under the patch, and test_gevent.py needs it.
collect_ignore = ["cli"] if PATCHED else ["runtime/test_gevent.py"]
# These configure Django in another way than the frameworks' tests, so they run only when named.
collect_ignore += ["integrations/databases"]


def pytest_addoption(parser):
    stores = ["redis", "memory", "sentinel", "cluster", "quorum"]
    parser.addoption("--store", action="append", choices=stores, help="run the contract suite only")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_generate_tests(metafunc):
    if "url" in metafunc.fixturenames and "store" in metafunc.fixturenames:
        metafunc.parametrize("store", metafunc.config.getoption("store") or ["redis", "memory"])


def is_beyond_quorum(item):
    needs = item.get_closest_marker("needs_fences") or item.get_closest_marker("needs_scopes")
    return needs and item.callspec.params["store"] == "quorum"


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, as in `tox -e takeovers`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if config.getoption("store"):
        items[:] = [item for item in items if "store" in item.fixturenames]
        items[:] = [item for item in items if not is_beyond_quorum(item)]


def pytest_collection_finish():
    # A full collection of all that is imported stops every thread, on a busy machine for longer
    # than the tests' short leases last.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def count_threads(monkeypatch):
    start = native._start_new_thread
    started.clear()
    monkeypatch.setattr(native, "_start_new_thread", lambda *call: started.add(start(*call)))


@pytest.fixture(autouse=True)
def log_afresh():
    _log._last_logged.clear()


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Runs after every test, once its locks are closed."""
    yield
    until(lambda: background_threads() == 0, patience=5)
    holders = [table.get()._locks, waiters.get(), unfinished.get()]
    holders += [store._entries for store in memory._stores.get().values()]
    leftovers = [name for holder in holders for name in holder]
    for holder in holders:
        holder.clear()  # so that one test's leak fails no other
    assert leftovers == []


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.stop()


@pytest.fixture
def server(shared_server):
    """A server that the test must leave running and configured as it was."""
    shared_server.client.flushall()
    yield shared_server
    assert_every_key_expires(shared_server.client)


@pytest.fixture
def start_server(tmp_path):
    with ExitStack() as stack:

        def start(*arguments):
            server = RedisServer(tmp_path, *arguments)
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture
def own_server(start_server):
    """A server that the test may break."""
    return start_server()


@pytest.fixture
def down(own_server):
    own_server.stop()
    return own_server


@pytest.fixture
def proxy(server):
    with UserLock(server.url) as locks:
        visit(locks)  # loads the scripts, so that a fault hits a command that runs
    proxy = Proxy(server)
    yield proxy
    proxy.close()


@pytest.fixture
def connect():
    """Builds locks that are closed after the test."""
    with ExitStack() as stack:
        yield lambda target, **settings: stack.enter_context(UserLock(target, **settings))


@pytest.fixture(scope="session")
def shared_sentinel(tmp_path_factory):
    with SentinelFleet(tmp_path_factory.mktemp("sentinel")) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with ClusterFleet(tmp_path_factory.mktemp("cluster"), replicas=0) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def shared_quorum(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("quorum"), 3) as fleet:
        yield fleet


@pytest.fixture
def nobody_lags(monkeypatch):
    """A quorum goes on without a server that is slow, as any may be on a busy machine."""
    monkeypatch.setattr(voter, "LAGS_AFTER", 600)


@pytest.fixture
def url(request, store):
    """Each store in turn: a test that uses this is part of the contract suite."""
    if store == "memory":
        return f"memory://{uuid4()}"
    if store == "redis":
        return request.getfixturevalue("server").url
    if store == "quorum":
        request.getfixturevalue("nobody_lags")
    fleet = request.getfixturevalue(f"shared_{store}")
    for primary in fleet.primaries():
        primary.client.flushall()
    return fleet.url


@pytest.fixture
def locks(url, connect):
    return connect(url)


@pytest.fixture
def run():
    """Starts programs that are killed after the test."""
    with ExitStack() as stack:

        def start(*arguments, **keywords):
            program = Program(*arguments, **keywords)
            stack.callback(program.kill)
            return program

        yield start
