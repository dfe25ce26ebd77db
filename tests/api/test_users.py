import enum
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from redis.crc import key_slot

from userlock import LockUsageError, User, UserLock
from userlock._stores.redis.format import keys_of

locks = UserLock("memory://")


class Region(enum.Enum):
    KOREA = "KR"


class Shard(enum.IntEnum):
    FIRST = 1


class Masked(str):
    def __str__(self):
        return "***"


@pytest.mark.parametrize(
    ("user", "key"),
    [
        (("KR", 1024), "KR:1024"),
        (("KR", "1024"), "KR:1024"),
        (User("KR", 1024), "KR:1024"),
        (("KR", 0), "KR:0"),
        (("KR", -7), "KR:-7"),
        (("KR", 10**40), "KR:1" + "0" * 40),
        ((Region.KOREA, Shard.FIRST), "KR:1"),
        ((7, UUID(int=1)), "7:00000000-0000-0000-0000-000000000001"),
        (("kr", "Ann 김"), "kr:Ann 김"),
        (("KR", "a:{b}%"), "KR:a:%7Bb%7D%25"),
        (("KR", Masked("ann")), "KR:ann"),
        (("KR", "{" * 256), "KR:" + "%7B" * 256),
    ],
)
def test_key(user, key):
    assert locks.key(user) == f"GlobalUserLock:{key}"


def test_a_bare_id_takes_the_default_region():
    regional = UserLock("memory://", region=Region.KOREA, prefix="game:lock")
    assert regional.key(0) == "game:lock:KR:0"
    assert regional.key(("US", 5)) == "game:lock:US:5"


def test_one_user_however_spelled():
    assert {User("KR", 1024), User(Region.KOREA, "1024")} == {User("KR", 1024)}
    assert str(User("KR", 1024)) == "KR:1024"


BAD_NAMES = [True, 1.0, b"1", object(), None, "", "x" * 257, "\ud800", enum.Enum("E", {"A": 1.5}).A]


@pytest.mark.parametrize("name", [*BAD_NAMES, pytest.param(10**5000, id="huge")])
def test_bad_region_or_id(name):
    with pytest.raises(LockUsageError, match="id"):
        locks.hold(("KR", name))
    with pytest.raises(LockUsageError, match="region"):
        locks.hold((name, 1))


@pytest.mark.parametrize("user", [1024, "KR:1024", ("KR",), ("KR", 1, 2), ["KR", 1], None, 1.5])
def test_not_a_user(user):
    with pytest.raises(LockUsageError):
        locks.key(user)


@pytest.mark.parametrize("region", ["K:R", "K{", "K}"])
def test_region_may_not_hold_separators(region):
    with pytest.raises(LockUsageError, match="region"):
        User(region, 1)


users = st.builds(User, st.text("ab%", min_size=1, max_size=2), st.text("ab:{}%7BD25", min_size=1))


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.sets(users, min_size=2))
def test_different_users_never_share_a_key_and_helpers_share_its_slot(people):
    keys = {locks.key(user) for user in people}
    assert len(keys) == len(people)
    for key in keys:
        assert len({key_slot(name.encode()) for name in keys_of(key, "token")}) == 1
