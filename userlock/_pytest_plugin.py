"""The `user_lock` fixture. pytest finds this module through an entry point."""

import os
from collections.abc import Iterator

import pytest

from ._lock import UserLock


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("userlock").addoption(
        "--userlock-url",
        metavar="URL",
        help="the Redis for the user_lock fixture (default: memory://)",
    )


@pytest.fixture
def user_lock(request: pytest.FixtureRequest) -> Iterator[UserLock]:
    """A `UserLock` that shares nothing with another test's. A bare id is in the region "test"."""
    name = f"test-{os.urandom(6).hex()}"
    if url := request.config.getoption("--userlock-url"):
        locks = UserLock(url, region="test", prefix=f"GlobalUserLock:{name}")
    else:
        locks = UserLock(f"memory://{name}", region="test")
    with locks:
        yield locks
