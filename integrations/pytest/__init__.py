"""The `user_lock` fixture. pytest finds it through an entry point.

It installs outside the package, as `pytest_userlock`: importing userlock imports `ssl`, and that
must not come before a suite's gevent patch.
"""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from userlock import UserLock


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("userlock").addoption(
        "--userlock-url",
        metavar="URL",
        help="the Redis for the user_lock fixture (default: memory://)",
    )


@pytest.fixture
def user_lock(request: pytest.FixtureRequest) -> Iterator["UserLock"]:
    """A `UserLock` that shares nothing with another test's. A bare id is in the region "test"."""
    from userlock import UserLock

    name = f"test-{os.urandom(6).hex()}"
    if url := request.config.getoption("--userlock-url"):
        locks = UserLock(url, region="test", prefix=f"GlobalUserLock:{name}", grace=0)
    else:
        locks = UserLock(f"memory://{name}", region="test")
    with locks:
        yield locks
