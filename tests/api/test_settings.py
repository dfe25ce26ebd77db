import itertools
import pickle
import traceback
from datetime import timedelta

import pytest
import redis
import redis.asyncio
from tenacity import wait_fixed

import userlock
from tests.support import KEY, USER
from tests.support.threads import background_threads
from userlock import Decision, LockUsageError, User, UserLock, UserLockError, locking


async def coroutine_function(*_):
    pass


@pytest.mark.parametrize("lease", [15, 15.0, "15", " 15\n", timedelta(seconds=15)])
def test_seconds_as_people_type_them(server, connect, lease):
    with connect(server.url, lease=lease).hold(USER):
        assert 10_000 < server.client.pttl(KEY) <= 15_000


@pytest.mark.parametrize("typed", ["fail_open", "FAIL_OPEN", "Fail-Open ", Decision.FAIL_OPEN])
def test_policy_as_people_type_it(typed):
    assert (
        UserLock("memory://", on_unavailable=typed)._defaults.on_unavailable is Decision.FAIL_OPEN
    )


@pytest.mark.timeout(10)
def test_input_that_is_too_big_to_read_is_refused_at_once():
    locks = UserLock("memory://", region="KR")
    with pytest.raises(LockUsageError, match="256 characters"):
        locks.hold(1 << 100_000_000)
    for name in ("lease", "wait", "max_hold", "max_waiters", "shared", "resources"):
        with pytest.raises(LockUsageError, match=name):
            locks.hold(USER, **{name: -(10**5000)})
    for endless in (itertools.count(), itertools.repeat("bag")):
        with pytest.raises(LockUsageError, match="resources"):
            locks.hold(USER, resources=endless)


def test_a_huge_count_is_no_limit(locks):
    with locks.hold(USER, max_waiters=10**5000) as lease:
        assert lease.locked


def test_defaults():
    assert UserLock("memory://")._defaults[:5] == (7, 15, 120, 64, Decision.FAIL_CLOSED)
    assert UserLock("memory://", max_waiters="8")._defaults.max_waiters == 8


BAD_SECONDS = [-1, 0.0009, float("nan"), float("inf"), 10**400, "soon", "", True, [1]]
BAD_OPTIONS = [
    *((name, value) for name in ("lease", "wait", "max_hold") for value in BAD_SECONDS),
    *[("lease", 0), ("lease", None), ("wait", None), ("max_hold", 0)],
    *(("max_waiters", value) for value in (-1, 1.5, "many", True, None)),
    *(("on_unavailable", value) for value in ("open", None, True, coroutine_function)),
]


@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS, ids=lambda value: repr(value)[:14])
def test_a_bad_option_is_refused_wherever_it_is_given(name, value):
    locks = UserLock("memory://")
    for give in (
        lambda **option: UserLock("memory://", **option),
        lambda **option: locks.hold(USER, **option),
        lambda **option: locks.hold(None, **option),
        lambda **option: locks.hold_all(USER, **option),
        locks.guard,
        locking,
    ):
        with pytest.raises(LockUsageError, match=name):
            give(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("label", 5), ("label", "x" * 257), ("shared", "false"), ("timeout", 1), ("also", list)],
)
def test_bad_options_of_one_call(name, value):
    with pytest.raises(LockUsageError, match=name):
        UserLock("memory://").hold(USER, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("redis_timeout", 0),
        ("prefix", ""),
        ("prefix", "{a}"),
        ("prefix", 5),
        ("region", "K:R"),
        ("identify", "me"),
        ("identify", coroutine_function),
        ("retry_wait", 0.1),
        ("retry_wait", wait_fixed),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(LockUsageError, match=name):
        UserLock("memory://", **{name: value})


def test_wait_must_be_below_max_hold_except_in_one_call(connect):
    with pytest.raises(LockUsageError, match="below max_hold"):
        UserLock("memory://", wait=5, max_hold=5)
    with connect("memory://", wait=500, max_hold=None).hold(USER, max_hold=5) as lease:
        assert lease.locked


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:6379",
        "http://:hunter2@127.0.0.1",
        "redis://",
        "redis://:hunter2@",
        "redis://:hunter2/x@127.0.0.1",
        "redis://me:hunter2?x@127.0.0.1",
        "redis://me:12?hunter2@127.0.0.1",
        "redis://me:12#hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1/one",
        "redis://:hunter2@127.0.0.1?socket_timeout=x",
        "redis://:hunter2@127.0.0.1?no_such_option=1",
        "unix://",
        "redis+sentinel://:hunter2@127.0.0.1",
        "redis+sentinel://me:hunter2/x@127.0.0.1/main",
        "redis+sentinel://me:12/hunter2@127.0.0.1/main",
        "redis+sentinel://:hunter2@127.0.0.1,/main",
        "redis+sentinel://:hunter2@127.0.0.1/main/one",
        "redis+cluster://:hunter2@",
        "redis+cluster://:hunter2@a,:hunter2@b",
        "redis+sentinel://a:/main",
        "redis+cluster://me:12?hunter2@127.0.0.1",
        "redis+cluster://127.0.0.1?sentinel_password=hunter2",
        "redis+quorum://:hunter2@a,b",
        "redis+quorum://:hunter2@a,b,c?quarantine=soon",
        "redis+other://:hunter2@a",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(LockUsageError) as caught:
        UserLock(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_other_targets_are_refused():
    for target in (
        None,
        b"memory://",
        redis.asyncio.Redis(),
        redis.ConnectionPool(),
        redis.Sentinel([]),
    ):
        with pytest.raises(LockUsageError, match="UserLock needs"):
            UserLock(target)


def test_repr_has_no_password():
    shown = repr(UserLock("REDIS://me:hunter2@127.0.0.1:7/3"))
    assert shown == "<UserLock 'GlobalUserLock' on Redis at 127.0.0.1:7 (db 3)>"


def test_building_opens_no_connection_and_starts_no_thread(server, connect):
    before = server.connections_made()
    connect(server.url).guard(user="user")(lambda user: None)
    assert server.connections_made() == before
    assert background_threads() == 0


ERRORS = [getattr(userlock, name) for name in userlock.__all__]
ERRORS = [each for each in ERRORS if isinstance(each, type) and issubclass(each, Exception)]


@pytest.mark.parametrize("kind", ERRORS)
def test_errors_survive_pickling(kind):
    facts = {"user": User(*USER), "key": KEY, "label": "buy", "waited": 1.5}
    copy = pickle.loads(pickle.dumps(kind("try again", **facts)))
    assert (type(copy), str(copy), vars(copy)) == (kind, "try again", facts)


def test_error_tree():
    assert {
        kind.__name__: kind.__base__.__name__ for kind in ERRORS if kind is not UserLockError
    } == {
        "LockBusy": "UserLockError",
        "LockTimeout": "LockBusy",
        "QueueFull": "LockBusy",
        "WouldDeadlock": "LockBusy",
        "LockUnavailable": "UserLockError",
        "LockLost": "UserLockError",
        "LockUsageError": "UserLockError",
        "AnswerLost": "UserLockError",
        "KeyReused": "UserLockError",
    }
