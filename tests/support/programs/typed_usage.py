"""Checked by `mypy --strict`, where an ignore that is not needed is an error."""

from collections.abc import Iterator
from datetime import timedelta
from typing import assert_type

from redis import Redis
from tenacity import wait_fixed

from userlock import Decision, Lease, User, UserLock, locking, read_only


def build(client: Redis) -> UserLock:
    return UserLock(
        client,
        lease=timedelta(seconds=15),
        wait="7",
        on_unavailable=lambda outage: Decision.RETRY if outage.elapsed < 1 else Decision.FAIL_OPEN,
        retry_wait=wait_fixed(0.1),
    )


locks = UserLock("memory://", region="KR", identify=lambda: 1024)


@locks.guard(user="who", wait=1, also=lambda who, item: [User("US", 7)])
@locking(resources={"bag"})
def buy(who: int, item: str) -> bool:
    with locks.hold(("KR", who)) as lease:
        assert_type(lease, Lease)
        return lease.locked


class Shop:
    @locks.guard
    @read_only
    def browse(self, page: int) -> Iterator[str]:
        yield str(page)


def use() -> None:
    assert_type(buy(1024, item="sword"), bool)
    assert_type(Shop().browse(1), Iterator[str])
    assert_type(locks.inspect(1024).holders[0].label, str)
    with locks.hold_all(1, ("US", "2")) as leases:
        assert_type(leases[0].fence, int | None)
    buy("1024", "sword")  # type: ignore[arg-type]
    locks.hold(1024, timeout=1)  # type: ignore[call-arg]
    locks.hold(1.5)  # type: ignore[arg-type]
