"""Rules mark handlers by name, and guests are users of their own."""

import pytest

from tests.support.actors import Holder, visit
from userlock import LockTimeout, LockUsageError, User, locking, read_only
from userlock.adapter import Rule, Rules, Turn
from userlock.pipeline import LockBehavior, Pipeline


def kind_of(name, rules, *marked):
    return Rule("view", *Rules(rules).marked(name), *marked).kind


def test_the_first_match_counts_and_a_handlers_own_marker_wins():
    rules = {"get  /export/*": locking(shared=True), "GET *": read_only, "* /a/[0-9]": read_only}
    names = ["GET /export/1", "HEAD /export/1", "GET /", "POST /", "POST /a/[0-9]", "POST /a/1"]
    expected = ["scoped", "scoped", "read-only", "locked", "read-only", "locked"]
    assert [kind_of(name, rules) for name in names] == expected
    assert kind_of("GET /", rules, locking()(lambda: None)) == "locked"


@pytest.mark.parametrize(
    "wrong", [[("GET *", read_only)], {7: read_only}, {"*": "read_only"}, {"*": locking}, {"*": id}]
)
def test_wrong_rules(wrong):
    with pytest.raises(LockUsageError, match="rule"):
        Rules(wrong)


def test_in_a_pipeline(connect):
    locks = connect("memory://", region="KR")
    rules = {"fl*": read_only, "Missing": read_only}
    commands = Pipeline([LockBehavior(locks, user=lambda _: 1024, rules=rules)])
    for kind in (int, float):
        commands.handler(kind)(lambda _: locks.current() is not None)
    assert (commands.send(1), commands.send(1.0)) == (True, False)
    audit = [("float", "read-only"), ("int", "locked"), ("Missing", "unmatched rule")]
    assert commands.audit() == audit


def test_a_guest_is_never_a_real_user(locks):
    guest = locks.guest("a secret")
    namesake = User(guest.region, guest.id)
    assert (guest == locks.guest("a secret"), guest == namesake) == (True, False)
    assert "secret" not in locks.key(guest) != locks.key(namesake)
    with Holder(locks, guest):
        assert visit(locks, namesake, wait=0).user == namesake
        with pytest.raises(LockTimeout):
            visit(locks, locks.guest("a secret"), wait=0)


def test_a_guest_is_in_the_default_region_and_locks_nobody_else(connect):
    locks = connect("memory://", region="KR")
    rule = Rule("gift", locking(also=lambda: [2048])(lambda: None))
    with Turn() as turn:
        turn.take(locks, rule, lambda: locks.guest("cart"))
        assert [lease.user.region for lease in turn.leases] == ["KR"]


def test_a_guard_refuses_to_lock_others_for_a_guest(locks):
    gift = locks.guard(lambda: None, user=lambda: locks.guest("cart"), also=lambda: [("KR", 7)])
    with pytest.raises(LockUsageError, match="guest"):
        gift()


def test_a_guest_may_wait_for_a_real_user(connect):
    locks = connect("memory://")
    with Holder(locks, ("KR", 7)), locks.hold(locks.guest("cart")), pytest.raises(LockTimeout):
        visit(locks, ("KR", 7), wait=0.05)


def test_an_enforced_user_is_enforced_beside_any_other(connect):
    modes = {"7": "enforce"}
    locks = connect("memory://", region="KR", mode=lambda user, _: modes.get(user.id, "off"))
    with locks.hold_all(1, 7):
        assert locks.require(7).locked
    with locks.hold(locks.guest("cart")), locks.hold(7) as lease:
        assert lease.locked


def test_a_rule_that_earlier_ones_leave_nothing_to_is_reported():
    rules = Rules(dict.fromkeys(["GET /a", "GET *", "GET /b", "HEAD /a", "* /b"], read_only))
    names = ["GET /a", "HEAD /a", "GET /b", "POST /b"]
    assert rules.unmatched(names) == [("GET /b", "shadowed rule"), ("HEAD /a", "shadowed rule")]
