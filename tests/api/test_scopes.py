"""Contract: resources and shared holds."""

import enum

import pytest

from tests.support import OTHER, PAST_A_LEASE, SHORT_LEASE, USER, throughout, until, until_queued
from tests.support.actors import Holder, Task, visit
from userlock import LockTimeout, LockUsageError, WouldDeadlock, locking

WHOLE = {}
READ_ALL = {"shared": True}
MAIL = {"resources": {"mail"}}
READ_MAIL = {"resources": {"mail"}, "shared": True}
BAG = {"resources": {"bag"}}
MAIL_AND_BAG = {"resources": {"mail", "bag"}}
SCOPES = [WHOLE, READ_ALL, MAIL, READ_MAIL, BAG, MAIL_AND_BAG]


def succeeds(function, failure):
    try:
        function()
    except failure:
        return False
    return True


@pytest.mark.parametrize(
    ("held", "beside"),
    [
        (WHOLE, []),
        (READ_ALL, [READ_ALL, READ_MAIL]),
        (MAIL, [BAG]),
        (READ_MAIL, [READ_ALL, READ_MAIL, BAG]),
        (MAIL_AND_BAG, []),
    ],
    ids=str,
)
@pytest.mark.needs_scopes
def test_what_runs_beside_what(locks, held, beside):
    with Holder(locks, **held):
        entered = [
            s for s in SCOPES if succeeds(lambda s=s: visit(locks, wait=0, **s), LockTimeout)
        ]
    assert entered == beside


@pytest.mark.parametrize(
    ("held", "inside"),
    [
        (WHOLE, SCOPES),
        (READ_ALL, [READ_ALL, READ_MAIL]),
        (MAIL, [MAIL, READ_MAIL]),
        (READ_MAIL, [READ_MAIL]),
        (MAIL_AND_BAG, [MAIL, READ_MAIL, BAG, MAIL_AND_BAG]),
    ],
    ids=str,
)
def test_an_owner_reenters_what_it_has_and_is_refused_more(locks, held, inside):
    with locks.hold(USER, **held) as outer:
        entered = [s for s in SCOPES if succeeds(lambda s=s: visit(locks, **s), LockUsageError)]
        assert outer.locked
    assert entered == inside


def test_a_narrow_inner_hold_does_not_narrow_its_owner(locks):
    with locks.hold(USER) as outer, locks.hold(USER, **READ_MAIL):
        assert visit(locks).fence == outer.fence


@pytest.mark.needs_scopes
def test_resources_are_granted_all_at_once_and_nobody_overtakes(locks):
    with Holder(locks, **MAIL):
        both = Holder(locks, **MAIL_AND_BAG)
        until_queued(locks)
        assert [each.resources for each in locks.inspect(USER).holders] == [{"mail"}]
        with pytest.raises(LockTimeout):
            visit(locks, wait=0, **BAG)
        assert visit(locks, wait=0, resources={"quests"}).fence
    both.entered().leave()


@pytest.mark.needs_scopes
def test_readers_never_starve_a_writer_and_then_enter_together(locks):
    with Holder(locks, **READ_ALL) as first_reader:
        assert (first_reader.lease.locked, first_reader.lease.fence) == (True, None)
        writer = Holder(locks)
        until_queued(locks)
        readers = [Holder(locks, **READ_ALL) for _ in range(3)]
        until_queued(locks, 4)
    with writer:
        assert [reader.lease for reader in readers] == [None] * 3
    with readers[0], readers[1], readers[2]:
        assert [each.shared for each in locks.inspect(USER).holders] == [True] * 3


@pytest.mark.needs_scopes
def test_a_writer_that_gives_up_lets_the_readers_behind_it_in(locks):
    with Holder(locks, **READ_ALL):
        writer = Task(visit, locks, wait=0.3)
        until_queued(locks)
        visit(locks, **READ_ALL)
        with pytest.raises(LockTimeout):
            writer.result()


@pytest.mark.needs_scopes
def test_each_holder_has_a_lease_of_its_own(locks):
    living = Holder(locks, lease=SHORT_LEASE, **BAG)
    with living, Holder(locks, max_hold=0.2, **MAIL) as hung:
        with Holder(locks, lease=600, max_hold=None, resources={"quests"}):
            assert visit(locks, **MAIL).fence > hung.lease.fence
            assert hung.lease.lost
        hung.leave()
        throughout(PAST_A_LEASE, lambda: living.lease.locked)
        with pytest.raises(LockTimeout):
            visit(locks, wait=0, **BAG)


def test_a_holder_that_leaves_takes_its_long_expiry_with_it(server, connect):
    locks = connect(server.url)
    with Holder(locks, lease=10, **BAG):
        visit(locks, lease=100, **MAIL)
        assert 0 < server.client.ttl(locks.key(USER)) <= 10


def test_when_the_key_goes_every_holder_is_lost(server, connect):
    locks = connect(server.url, lease=1.5)
    with Holder(locks, **BAG) as one, Holder(locks, **READ_MAIL) as other:
        server.client.delete(locks.key(USER))
        with locks.hold(USER, resources={"quests"}) as newcomer:
            until(lambda: one.lease.lost and other.lease.lost)
            assert newcomer.locked


@pytest.mark.needs_scopes
def test_out_of_order_a_conflicting_waiter_is_not_overtaken(locks):
    with Holder(locks, **MAIL):
        waiter = Task(visit, locks, **MAIL_AND_BAG)
        until_queued(locks)
        with locks.hold(OTHER):
            assert visit(locks, resources={"quests"}).fence
            with pytest.raises(WouldDeadlock):
                visit(locks, **BAG)
    waiter.result()


@pytest.mark.needs_scopes
def test_scopes_through_guard_and_locking(locks):
    def scope_held():
        (holder,) = locks.inspect(USER).holders
        return holder.resources, holder.shared

    assert locks.guard(user=lambda: USER, **MAIL)(scope_held)() == ({"mail"}, False)
    marked = locking(resources=iter(["bag"]), shared=True)(scope_held)
    guarded = locks.guard(user=lambda: USER, **MAIL)(marked)
    assert [guarded(), guarded()] == [({"bag"}, True)] * 2


class Part(enum.Enum):
    MAIL = "mail"


@pytest.mark.needs_scopes
def test_a_resource_is_named_like_an_id(locks):
    with Holder(locks, resources=[Part.MAIL, 7]):
        for same in ("mail", "7"):
            with pytest.raises(LockTimeout):
                visit(locks, wait=0, resources={same})
        assert visit(locks, wait=0, resources={"Mail", "mail,7", *range(100, 162)}).fence


@pytest.mark.parametrize(
    "resources", ["mail", b"mail", Part.MAIL, 7, set(), {""}, {None}, {1.5}, range(65)], ids=repr
)
def test_bad_resources(locks, resources):
    with pytest.raises(LockUsageError, match="resource"):
        locks.hold(USER, resources=resources)
