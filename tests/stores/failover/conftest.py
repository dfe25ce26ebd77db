from contextlib import ExitStack

import pytest

from tests.support.fleets import Fleet
from userlock import Quorum


@pytest.fixture
def start_fleet(tmp_path):
    with ExitStack() as stack:
        yield lambda kind, *arguments, **keywords: stack.enter_context(
            kind(tmp_path, *arguments, **keywords)
        )


@pytest.fixture
def nodes(start_fleet):
    return start_fleet(Fleet, 3).servers


@pytest.fixture
def quorum(nodes):
    return Quorum([nodes[0].url, nodes[1].new_client(), nodes[2].url])


@pytest.fixture
def stranger(nodes, connect):
    """Makes a lock that shares nothing in this process with the test's, as if in another one."""
    urls = [node.url.replace("127.0.0.1", "localhost") for node in nodes]
    return lambda **settings: connect(Quorum(urls), **settings)
