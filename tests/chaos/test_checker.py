"""The checker, on histories whose faults are known."""

from .checker import Block, check, why_untold

LEFT = {"answered": True, "granted_by": "6379"}


def block(name, start, end, *, fence, valid_until=None, lost=False, user=1):
    return [
        {"kind": "read", "hold": name, "at": start, "user": user, "fence": fence},
        {"kind": "write", "hold": name, "at": end, "valid_until": valid_until or end},
        {"kind": "left", "hold": name, "at": end, "lost": lost, **LEFT},
    ]


def counts(*blocks):
    found = check(sorted((event for each in blocks for event in each), key=lambda e: e["at"]))
    pairs = (found.overlaps, found.valid_overlaps, found.unreported)
    return (*map(len, pairs), found.lost_updates, found.lost_updates_fenced, found.unavailable)


def test_turns_with_a_gap_between():
    assert counts(block("a", 1, 2, fence=1), block("b", 5, 6, fence=2)) == (0, 0, 0, 0, 0, 3)


def test_two_users_never_overlap():
    assert counts(block("a", 1, 3, fence=1), block("b", 2, 3, fence=2, user=2)) == (0,) * 6


def test_a_paused_holder_that_is_told():
    paused = block("a", 1, 9, fence=1, valid_until=2, lost=True)
    assert counts(paused, block("b", 2, 9, fence=2)) == (1, 0, 0, 1, 0, 0)


def test_two_valid_leases_with_one_fence():
    assert counts(block("a", 1, 3, fence=7), block("b", 2, 4, fence=7)) == (1, 1, 1, 1, 1, 0)


def test_a_killed_holders_block_ends_with_it():
    killed = [block("41-a", 1, 0, fence=1)[0], {"kind": "killing", "pid": 41, "at": 2}]
    assert counts(killed, block("b", 3, 4, fence=2)) == (0, 0, 0, 0, 0, 2)


def test_an_unreported_overlap_on_one_server_that_answered_has_no_excuse():
    def why(**facts):
        return why_untold(Block(1, 1, start=1, **facts), Block(1, 2, start=2))

    assert why() is None
    assert why(granted_by="6380") == "a replaced primary still answered"
    assert why(was_answered=False) == "a release got no answer"
