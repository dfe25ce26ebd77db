"""A number or a UUID has one lock, however it is spelt."""

from uuid import UUID

import pytest

from tests.support import is_free, until, until_queued
from tests.support.actors import Holder, Task, visit
from userlock import LockTimeout, QueueFull, User
from userlock.testing import held_by_other, lose

ID = UUID("0f8fad5b-d9cb-469f-a165-70867728950e")
SPELLINGS = [
    *[(text, 22) for text in ("022", " 22", "+22", "2_2", "٢٢", "22\n", "22".zfill(32))],
    ("-0", 0),
    *[(text, ID) for text in (str(ID).upper(), ID.hex, ID.urn, f"{{{ID}}}")],
    (UUID(int=22).hex, UUID(int=22)),
]
PLAIN, PADDED = ("KR", 22), ("KR", "022")


@pytest.mark.parametrize(("spelt", "plain"), SPELLINGS, ids=ascii)
def test_each_spelling_keeps_the_other_out(locks, spelt, plain):
    for held, wanted in [(spelt, plain), (plain, spelt)]:
        with held_by_other(locks, ("KR", held)), pytest.raises(LockTimeout):
            visit(locks, ("KR", wanted), wait=0)
        until(lambda: is_free(locks, ("KR", spelt)))


@pytest.mark.parametrize("other", ["22.0", "0x16", "2 2", "22a", "220"])
def test_other_text_is_another_user(locks, other):
    with held_by_other(locks, PLAIN):
        assert visit(locks, ("KR", other), wait=0).user.id == other


def test_a_spelling_keeps_its_own_key_for_other_services(server, connect):
    locks, keys = connect(server.url), ["GlobalUserLock:KR:22", "GlobalUserLock:KR:022"]
    with locks.hold(PADDED):
        assert (locks.key(PADDED), server.client.exists(*keys)) == (keys[1], 2)
    assert server.client.exists(*keys) == 0
    server.client.set(keys[1], "another service", px=60_000)
    with pytest.raises(LockTimeout):
        visit(locks, PADDED, wait=0.05)
    assert [each.foreign for each in locks.inspect(PADDED).holders] == [True]
    assert visit(locks, PLAIN, wait=0).user.id == "22"


@pytest.mark.parametrize("gone", ["22", "022"])
def test_losing_either_key_is_one_loss(server, connect, gone):
    events = []
    with connect(server.url, lease=0.3, on_event=events.append).hold(PADDED) as lease:
        server.client.delete(f"GlobalUserLock:KR:{gone}")
        until(lambda: not lease.locked)
        assert lease.lost
    until(lambda: len(events) == 3)
    assert sorted(each.kind for each in events) == ["acquired", "lost", "released"]


def test_only_the_given_spelling_is_seen_and_only_once(url, connect):
    events, asked = [], []
    locks = connect(url, on_event=events.append, mode=lambda user, _: asked.append(user))
    user = User(*PADDED)
    assert (visit(locks, PADDED).user, asked) == (user, [user])
    assert [(each.kind, each.user) for each in events] == [("acquired", user), ("released", user)]


@pytest.mark.needs_fences
def test_the_plain_key_gives_the_queue_and_the_fence(locks):
    with Holder(locks, PLAIN) as holder:
        waiter = Task(visit, locks, PADDED)
        until_queued(locks, user=PLAIN)
        with pytest.raises(QueueFull):
            visit(locks, ("KR", "+22"), max_waiters=1)
    assert holder.lease.fence < waiter.result().fence < visit(locks, PLAIN).fence


@pytest.mark.parametrize(("outer", "inner"), [(PLAIN, PADDED), (PADDED, PLAIN)])
def test_holding_either_is_holding_both(locks, outer, inner):
    with locks.hold(outer) as lease:
        assert locks.require(inner) is lease
        assert visit(locks, inner, wait=0).user == User(*inner)
        lose(locks, inner)
        assert lease.lost


def test_one_hold_may_name_several_spellings(locks):
    with locks.hold_all(PADDED, ("KR", 1), PLAIN, ("KR", "+22"), wait=0) as leases:
        assert [(each.user.id, each.locked) for each in leases] == [
            (text, True) for text in ("022", "1", "22", "+22")
        ]
        assert locks.current() is leases[0]
    until(lambda: is_free(locks, PADDED) and is_free(locks, ("KR", "+22")))
