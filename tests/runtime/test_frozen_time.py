"""Contract: a user's test may freeze time. The lock goes by real time, as Redis does."""

from datetime import timedelta

import pytest
from freezegun import freeze_time

from tests.support import USER
from tests.support.actors import Holder, Task, visit
from userlock import LockTimeout


def test_a_wait_ends_while_time_is_frozen(locks):
    with Holder(locks), freeze_time("2001-01-01"), pytest.raises(LockTimeout):
        Task(visit, locks, wait=0.05).result()


def test_freezing_or_moving_time_inside_a_hold_loses_nothing(locks):
    with locks.hold(USER) as lease, freeze_time("2100-01-01") as frozen:
        assert lease.locked
        frozen.tick(timedelta(days=1))
        assert lease.locked
    assert not lease.lost
