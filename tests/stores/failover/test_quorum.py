"""`Quorum`: a majority of independent servers."""

import pytest
import redis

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
from tests.support.actors import Holder, Task, visit
from tests.support.checks import RIGHTS, assert_never_fails_open, url_with_rights
from tests.support.fleets import holding, until_all_hold
from tests.support.interrupts import assert_nothing_is_left, interrupt_everywhere
from tests.support.outages import busy
from tests.support.proxy import Proxy
from userlock import (
    Decision,
    LockLost,
    LockTimeout,
    LockUnavailable,
    LockUsageError,
    QueueFull,
    Quorum,
    UserLock,
)
from userlock._stores.redis import lua

OPEN = Decision.FAIL_OPEN


def warm_up(locks, nodes):
    """Afterwards every server has the scripts, and no call is on its way to one."""
    with locks.hold(USER):
        until_all_hold(nodes)
    until(lambda: not any(holding(nodes)))


def test_a_hold_is_renewed_and_released_on_every_server(nodes, quorum, connect, stranger):
    locks = connect(quorum)
    with locks.hold(USER, wait=0, lease=SHORT_LEASE, label="buy") as lease:
        until_all_hold(nodes)
        assert (lease.locked, lease.fence) == (True, None)
        assert [holder.label for holder in locks.inspect(USER).holders] == ["buy"]
        assert (
            connect(f"redis+quorum://{','.join(n.endpoint for n in nodes[::-1])}").current()
            is lease
        )
        with pytest.raises(LockTimeout):
            visit(stranger(), wait=PAST_A_LEASE)
        assert lease.locked and all(holding(nodes))
    until(lambda: all(node.calls("del") for node in nodes))  # a lease that runs out is no DEL
    assert (holding(nodes), lease.lost) == ([0, 0, 0], False)


def test_every_hold_takes_the_whole_user(quorum, connect, stranger):
    locks = connect(quorum, wait=0)
    with Holder(locks, resources={"mail"}, shared=True):
        for contender in (locks, stranger(wait=0)):
            with pytest.raises(LockTimeout):
                visit(contender, resources={"bag"}, shared=True)


def test_inside_a_process_there_is_a_queue_and_a_cap(quorum, connect):
    locks, entered = connect(quorum, max_waiters=3), []

    def request(number):
        with locks.hold(USER):
            entered.append(number)

    with Holder(locks):
        waiters = []
        for number in range(3):
            waiters.append(Task(request, number))
            until_queued(locks, number + 1)
        with pytest.raises(QueueFull):
            visit(locks)
    for waiter in waiters:
        waiter.result()
    assert entered == [0, 1, 2]


def test_a_frozen_minority_is_not_waited_for_and_is_tidied_up_later(nodes, quorum, connect):
    locks = connect(quorum, redis_timeout=600, lease=600, wait=0)
    warm_up(locks, nodes)
    nodes[0].freeze()
    with Holder(locks, lease=SHORT_LEASE) as holder:
        throughout(PAST_A_LEASE, lambda: holder.lease.locked)
        assert len(locks.inspect(USER).holders) == 1
    Task(visit, locks).result()
    nodes[0].thaw()
    with locks.hold(OTHER):
        until(lambda: nodes[0].client.exists(locks.key(OTHER)))
    assert holding(nodes) == [0, 0, 0]


def test_a_grant_that_a_node_makes_after_its_timeout_is_given_back(nodes, quorum, connect):
    locks = connect(quorum, redis_timeout=0.5, lease=600)
    warm_up(locks, nodes)
    nodes[0].freeze()
    with locks.hold(USER):
        until(locks._manager().store._voters[0].lags)  # or the release withdraws an unsent request
    throughout(1.2, lambda: is_free(locks))
    nodes[0].thaw()
    until(lambda: nodes[0].client.keys("*:gone:*") and holding(nodes) == [0, 0, 0])


@pytest.mark.parametrize("third", ["up", "dead", "frozen"])
def test_a_split_vote_is_contention_and_is_given_back(nodes, quorum, connect, third):
    locks = connect(quorum, on_unavailable=OPEN, redis_timeout=600, lease=600)
    nodes[1].client.set(KEY, "theirs", px=600_000)
    nodes[2].client.set(KEY, "a third's", px=600_000)
    {"up": lambda: None, "dead": nodes[2].stop, "frozen": nodes[2].freeze}[third]()
    with pytest.raises(LockTimeout):
        Task(visit, locks, wait=0.2).result()
    until(lambda: not nodes[0].client.exists(KEY))
    waiter, given_back = Task(visit, locks), nodes[0].calls("del")
    until(lambda: nodes[0].calls("del") > given_back + 2, patience=5)  # after each try
    nodes[1].client.delete(KEY)
    if third == "up":
        nodes[2].client.delete(KEY)
    assert not waiter.result().degraded


def test_no_majority_is_an_outage(nodes, quorum, connect, nobody_lags):
    locks = connect(quorum, redis_timeout=0.5, lease=600)
    nodes[0].stop()
    nodes[1].freeze()
    with pytest.raises(LockUnavailable, match="no majority") as caught:
        visit(locks)
    assert isinstance(caught.value.__cause__, redis.RedisError)
    assert not nodes[2].client.exists(KEY)
    assert visit(locks, on_unavailable=OPEN).degraded
    with pytest.raises(LockUnavailable):
        locks.inspect(USER)

    nodes[2].client.set(KEY, "theirs", px=600_000)
    with pytest.raises(LockUnavailable):
        visit(locks, on_unavailable=OPEN, wait=0.1)


def test_renewal_needs_a_majority(nodes, quorum, connect):
    with connect(quorum).hold(USER, lease=SHORT_LEASE) as lease:
        nodes[0].stop()
        throughout(PAST_A_LEASE, lambda: lease.locked)
        nodes[1].stop()
        until(lambda: lease.lost)
    with pytest.raises(LockLost, match="renewed in time"):
        lease.check()


def test_a_lock_that_a_majority_forgot_is_lost(nodes, quorum, connect, nobody_lags):
    with connect(quorum, lease=600, grace=600).hold(USER) as lease:
        until_all_hold(nodes)
        for node in nodes[:2]:
            node.client.delete(KEY)
    assert lease.lost


def test_no_waiter_fails_open_once_its_process_saw_the_user_held_elsewhere(nodes, quorum, connect):
    tries = []
    locks = connect(quorum, on_unavailable=OPEN, retry_wait=lambda state: tries.append(state) or 1)
    for node in nodes:
        node.client.set(KEY, "theirs", px=600_000)
    waiters = [Task(visit, locks, wait=1) for _ in range(3)]
    until_queued(locks, 3)
    until(lambda: len(tries) > 3)
    for node in nodes:
        node.stop()
    for waiter in waiters:
        with pytest.raises((LockUnavailable, LockTimeout)):
            waiter.result()


def test_a_server_that_was_busy_at_first_votes_later(nodes, quorum, connect):
    locks = connect(quorum)
    busy(nodes[0])
    visit(locks)
    nodes[0].client.script_kill()
    nodes[1].stop()
    assert visit(locks, on_unavailable=Decision.RETRY).user


def test_a_listener_that_is_stuck_on_a_breaker_holds_up_no_node(nodes, quorum, connect):
    stuck, may_go_on = [], []

    def listener(event):
        if event.kind == "breaker_opened":
            stuck.append(event)
            until(lambda: may_go_on, patience=60)
            stuck.remove(event)

    locks = connect(quorum, on_event=listener)
    nodes[0].stop()
    until(lambda: visit(locks) and stuck)
    nodes[0].start()
    try:
        until(lambda: visit(locks) and nodes[0].calls("del"))
        assert stuck
    finally:
        may_go_on.append(True)


def test_a_late_release_cannot_free_the_next_try(nodes, connect):
    proxy = Proxy(nodes[0])
    with UserLock(Quorum([proxy.url, nodes[1].url, nodes[2].url])) as locks:
        warm_up(locks, nodes)
        for node in nodes[1:]:
            node.client.set(KEY, "theirs", px=600_000)
        proxy.delay_request(containing=lua.RELEASE.sha)
        holder = Holder(locks)
        until(lambda: proxy.delayed)
        nodes[1].client.delete(KEY)  # so the winning try needs the server behind the proxy
        with holder:
            proxy.deliver()
            assert nodes[0].client.exists(KEY)
    proxy.close()


def test_an_interrupt_at_any_point_leaves_nothing(nodes, quorum, connect):
    locks = connect(quorum, lease=600, max_hold=None)
    visit(locks)

    def check():
        assert_nothing_is_left(locks)
        until(lambda: holding(nodes) == [0, 0, 0])

    interrupt_everywhere(lambda: visit(locks), check)


def test_a_refusal_by_a_minority_is_logged_and_by_a_majority_raised(nodes, connect, caplog):
    right, wrong = [n.url for n in nodes], [n.url.replace("//", "//x:hunter2@") for n in nodes]
    assert visit(connect(Quorum([wrong[0], *right[1:]]))).user
    until(lambda: "refused the lock" in caplog.text)
    assert_never_fails_open(connect(Quorum([*wrong[:2], right[2]])), "password")
    nodes[2].stop()
    assert_never_fails_open(connect(Quorum([wrong[0], *right[1:]])), "password")
    assert "hunter2" not in caplog.text


def test_a_quorum_must_know_who_votes(nodes, connect):
    twice = Quorum([nodes[0].url, nodes[0].url.replace("127.0.0.1", "localhost"), nodes[1].url])
    blind = Quorum([url_with_rights(node, f"{RIGHTS} -info") for node in nodes])
    assert_never_fails_open(connect(blind), "INFO")
    nodes[1].stop()  # or it could make a true majority before the twin has answered
    assert_never_fails_open(connect(twice), "same server")


@pytest.mark.parametrize(
    ("given", "match"),
    [
        ("redis://a,b,c", "list"),
        (["redis://a"], "odd number"),
        (["redis://a", "redis://b", "redis://c", "redis://d"], "odd number"),
        (["redis://a/0", "redis://a/1", "redis://b"], "a:6379 twice"),
        (["redis://a", "redis://b", "memory://"], "one server"),
        (["redis://a", "redis://b", "redis+cluster://c"], "one server"),
        (["redis://a", "redis://b", redis.Sentinel([("c", 1)]).master_for("x")], "one server"),
    ],
)
def test_wrong_nodes(given, match):
    with pytest.raises(LockUsageError, match=match):
        Quorum(given)


def test_replicas_are_refused():
    with pytest.raises(LockUsageError, match="replicas"):
        UserLock("redis+quorum://a,b,c", replicas=1)
