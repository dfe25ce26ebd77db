"""Contract: `hold_all` and `also=`."""

import functools
import itertools
import time

import pytest

from tests.support import (
    KEY,
    OTHER,
    PAST_A_LEASE,
    SHORT_LEASE,
    USER,
    is_free,
    throughout,
    until,
    until_queued,
)
from tests.support.actors import Holder, Task
from userlock import LockLost, LockTimeout, LockUsageError, User, WouldDeadlock, locking

THIRD = ("KR", 4096)


def visit_all(locks, *users, **options):
    with locks.hold_all(*users, **options) as leases:
        return leases


@pytest.mark.needs_fences
def test_a_lease_for_each_argument_in_the_order_given(locks):
    with locks.hold_all(OTHER, USER, ("KR", "2048")) as (other, user, again):
        assert (other.user, user.user) == (User(*OTHER), User(*USER))
        assert again is other
        assert user.fence < other.fence  # taken in key order
        assert (locks.require(USER), locks.require(OTHER)) == (user, other)
        user.release()
        assert (is_free(locks), other.locked) == (True, True)
    assert is_free(locks, OTHER)


def test_nothing_is_kept_on_failure(locks):
    with Holder(locks, OTHER):
        with pytest.raises(LockTimeout) as caught:
            visit_all(locks, THIRD, OTHER, USER, wait=0.05)
        assert caught.value.user == User(*OTHER)
        assert (is_free(locks), is_free(locks, THIRD), locks.current()) == (True, True, None)


def test_one_deadline(url, connect):
    attempts = []

    def pace(state):
        if not attempts:
            time.sleep(0.3)  # the whole wait goes on the first user
            first.leave()
        attempts.append(state.attempt_number)
        return 0

    locks = connect(url, retry_wait=pace)
    with Holder(locks) as first, Holder(locks, OTHER), pytest.raises(LockTimeout) as caught:
        visit_all(locks, USER, OTHER, wait=0.3)
    assert caught.value.user == User(*OTHER)
    assert set(attempts) == {1}  # the second user got no second try


def test_max_hold_starts_when_all_are_taken(locks):
    def trade():
        with locks.hold_all(USER, OTHER, max_hold=SHORT_LEASE) as leases:
            assert [lease.locked for lease in leases] == [True, True]
            until(lambda: all(lease.lost for lease in leases))
            until(lambda: is_free(locks) and is_free(locks, OTHER))

    with Holder(locks, OTHER):
        task = Task(trade)
        until_queued(locks, user=OTHER)
        throughout(PAST_A_LEASE, lambda: locks.inspect(USER).holders)
    task.result()


def test_a_user_lost_during_the_wait_for_the_next_stops_the_block(server, connect, caplog):
    locks = connect(server.url)
    with Holder(locks, OTHER):
        task = Task(visit_all, locks, USER, OTHER, lease=0.6)
        until_queued(locks, user=OTHER)
        server.client.delete(KEY)
        until(lambda: caplog.records)
    with pytest.raises(LockLost):
        task.result()
    until(lambda: is_free(locks, OTHER))


def test_inside_a_hold(locks):
    with locks.hold(OTHER) as outer:
        assert visit_all(locks, USER, OTHER, THIRD)[1].fence == outer.fence
        with Holder(locks), pytest.raises(WouldDeadlock):
            visit_all(locks, USER, OTHER)
        with Holder(locks, THIRD), pytest.raises(LockTimeout):
            visit_all(locks, USER, THIRD, wait=0.02)
        assert outer.locked
        assert is_free(locks)


def test_gifts_in_every_direction_at_once_all_finish(locks):
    people = [USER, OTHER, THIRD, ("US", 1024)]
    gold = dict.fromkeys(people, 100)

    @locks.guard(user="giver", also=lambda giver, taker: [taker], wait=60)
    def gift(giver, taker):
        before = gold[giver], gold[taker]
        time.sleep(0.001)
        gold[giver], gold[taker] = before[0] - 1, before[1] + 1

    for task in [Task(gift, *pair) for pair in list(itertools.permutations(people, 2)) * 4]:
        task.result()
    assert gold == dict.fromkeys(people, 100)


@pytest.mark.needs_scopes
def test_also_from_a_marker_or_a_parameter(locks):
    @locks.guard(user="giver")
    @locking(also="takers", resources={"mail"})
    def gift(giver, takers):
        return [locks.inspect(each).holders[0].resources for each in (giver, *takers)]

    assert gift(USER, [OTHER, USER]) == [{"mail"}] * 3
    assert gift(USER, (OTHER,)) == [{"mail"}] * 2
    assert gift(USER, []) == [{"mail"}]


def test_every_also_counts_and_current_is_the_first_user(locks):
    @locking(also=lambda: [THIRD])
    def gift():
        return locks.current().user, [locks.require(each).locked for each in (USER, OTHER, THIRD)]

    guard = locks.guard(user=lambda: OTHER, also=lambda: [USER])
    assert guard(gift)() == guard(functools.partial(gift))() == (User(*OTHER), [True] * 3)


@pytest.mark.parametrize("others", [OTHER, User(*OTHER), "2048", 2048, None, [None]], ids=repr)
def test_also_must_give_a_list_of_users(url, connect, others):
    with pytest.raises(LockUsageError):
        connect(url, region="KR").guard(user=lambda: USER, also=lambda: others)(lambda: None)()


def test_none_is_not_one_of_several_users(locks):
    for users in ((), (None,), (USER, None)):
        with pytest.raises(LockUsageError):
            locks.hold_all(*users)
    with pytest.raises(LockUsageError):
        locks.guard(user=lambda: None, also=lambda: [USER])(lambda: None)()
    assert locks.guard(user=lambda: None, also=list)(lambda: locks.current().user)() is None


def test_at_most_a_hundred_users(locks):
    users = [("KR", number) for number in range(101)]
    assert len(visit_all(locks, *users[:100], users[0])) == 101
    with pytest.raises(LockUsageError, match="at most 100"):
        locks.hold_all(*users)
    with pytest.raises(LockUsageError, match="at most 100"):
        locks.guard(user=lambda: users[0], also=lambda: users[1:])(lambda: None)()


def test_all_are_released_in_one_round_trip(proxy, connect):
    visit_all(connect(proxy.url), USER, OTHER, THIRD)
    assert proxy.round_trips == 3 + 1


@pytest.mark.parametrize(
    ("endless", "read"),
    [(itertools.count, 100), (lambda: itertools.repeat(7), 10_000)],
    ids=["new users", "one user"],
)
def test_also_is_read_no_further_than_the_limit(connect, endless, read):
    locks, seen = connect("memory://", region="KR"), []
    others = (seen.append(each) or each for each in endless())
    with pytest.raises(LockUsageError, match="at most 100 users, from a list of at most 10,000"):
        locks.guard(lambda: pytest.fail("it ran"), user=lambda: "ann", also=lambda: others)()
    assert len(seen) == read
