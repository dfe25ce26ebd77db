"""The checker's rule, on histories whose faults are known. The short form tries it on real runs."""

import pytest

from .checker import check
from .settings import ACCOUNTS, OPENING_GOLD

ONE_SERVER = {"store": "server", "replicas": 0, "followers": 0}
MIXED = {**ONE_SERVER, "is_mixed": True}
QUORUM = {"store": "quorum", "replicas": 0, "followers": 0}
SENTINEL = {"store": "sentinel", "replicas": 0, "followers": 2}
ONE_OF_TWO = {"store": "sentinel", "replicas": 1, "followers": 2}
ONE_OF_ONE = {"store": "cluster", "replicas": 1, "followers": 1}

BOTH_VALID, UNREPORTED = "two valid leases overlapped", "an overlap went unreported"
LOST_UPDATE, TWICE = "an update was lost", "a key was applied twice"


def block(name, start, end, *, user=0, is_of_0_2=False, **facts):
    """`facts` may have valid_until, ran_out, lost and answered."""
    own = {"attempt": name, "user": user, "pid": 41, "is_of_0_2": is_of_0_2, "asked": start}
    own |= {"valid_until": end, "ran_out": False, "lost": False, "answered": True, **facts}
    moments = {"entered": start, "ended": end, "left": end}
    return [{"kind": kind, "at": at, **own} for kind, at in moments.items()]


def span(fault, *, failovers=0, start=0, end=10):
    return {"kind": "span", "fault": fault, "failovers": failovers, "start": start, "end": end}


def checked(*events, setup=ONE_SERVER, is_checked=True, ledger=(), changes=None):
    accounts = [(n, OPENING_GOLD + (changes or {}).get(n, 0)) for n in range(ACCOUNTS)]
    books = {"kind": "books", "accounts": accounts, "ledger": ledger}
    setup = {"kind": "setup", "is_checked": is_checked, "is_mixed": False, **setup}
    return check([setup, *events, books])


def test_turns_and_other_users_are_no_overlap():
    blocks = [*block("a", 1, 2), *block("b", 5, 6), *block("c", 1, 6, user=2)]
    counts, broken = checked(span("freeze"), *blocks)
    assert (counts["holds"], counts.get("overlaps"), counts["unavailable"]) == (3, None, 1.5)
    assert not broken


def test_a_paused_holder_may_overlap_if_it_is_told():
    def after_a_pause(**facts):
        blocks = [*block("a", 1, 9, valid_until=2, **facts), *block("b", 3, 4)]
        counts, broken = checked(span("pause_holder"), *blocks)
        return counts["overlaps"], [*broken]

    assert after_a_pause(lost=True) == (1, [])
    assert after_a_pause(lost=False, answered=False) == (1, [UNREPORTED])


def test_a_killed_holders_block_ends_with_it():
    killed = [block("a", 1, 0)[0], {"kind": "killing", "pid": 41, "at": 2}]
    assert "overlaps" not in checked(span("kill_holder"), *killed, *block("b", 3, 4))[0]


@pytest.mark.parametrize(
    ("setup", "fault", "failovers", "is_allowed"),
    [
        (ONE_SERVER, "restart", 0, False),
        (ONE_SERVER, "kill", 0, False),
        (MIXED, "restart", 0, False),  # neither of these two blocks is of 0.2
        (QUORUM, "restart", 0, False),
        (SENTINEL, "restart", 0, False),
        (SENTINEL, "kill", 1, False),
        (SENTINEL, "kill", 2, True),
        (SENTINEL, "lagging_failover", 1, False),
        (SENTINEL, "quick_failover", 1, False),
        (SENTINEL, "freeze", 0, False),
        (SENTINEL, "freeze", 1, True),
        (SENTINEL, "split_brain", 1, True),
        (ONE_OF_TWO, "lagging_replica", 1, False),
        (ONE_OF_TWO, "split_brain", 1, False),
        (ONE_OF_TWO, "split_brain", 2, True),
        (ONE_OF_ONE, "bus_partition", 1, False),
        (ONE_OF_ONE, "migration", 0, False),
    ],
)
def test_two_valid_leases_need_a_replaced_primary(setup, fault, failovers, is_allowed):
    blocks = [*block("a", 1, 3, lost=True), *block("b", 2, 4)]
    counts, broken = checked(span(fault, failovers=failovers), *blocks, setup=setup)
    assert (counts["both valid"], [*broken]) == (1, [] if is_allowed else [BOTH_VALID])


@pytest.mark.parametrize("old", ["a", "b"])
@pytest.mark.parametrize(("fault", "expected"), [("restart", []), ("freeze", [BOTH_VALID])])
def test_a_worker_of_0_2_explains_them_only_if_redis_forgot(old, fault, expected):
    first = block("a", 1, 3, lost=True, is_of_0_2=old == "a")
    second = block("b", 2, 4, is_of_0_2=old == "b")
    assert [*checked(span(fault), *first, *second, setup=MIXED)[1]] == expected


def test_a_fault_does_not_excuse_blocks_that_came_after_it():
    spans = [span("split_brain", failovers=1, end=0.5), span("freeze", start=0.5)]
    blocks = [*block("a", 1, 3, lost=True), *block("b", 2, 4)]
    assert [*checked(*spans, *blocks, setup=SENTINEL)[1]] == [BOTH_VALID]


@pytest.mark.parametrize(
    ("fault", "failovers", "facts", "is_allowed"),
    [
        ("restart", 0, {"is_of_0_2": True, "answered": False}, True),
        ("restart", 0, {"is_of_0_2": True}, False),
        ("restart", 0, {"answered": False}, False),
        ("split_brain", 1, {}, True),
        ("lagging_failover", 1, {}, False),
        ("lagging_failover", 2, {}, True),
    ],
)
def test_an_unreported_overlap_needs_one_of_two_reasons(fault, failovers, facts, is_allowed):
    blocks = [*block("a", 1, 3, **facts), *block("b", 2, 4)]
    counts, broken = checked(span(fault, failovers=failovers), *blocks, setup=SENTINEL)
    assert (counts["unreported"], UNREPORTED not in broken) == (1, is_allowed)


def sent(key, payment="plain"):
    return {"kind": "sent", "key": key, "source": 0, "target": 1, "amount": 5, "payment": payment}


def acknowledged(key, number):
    return {"kind": "acknowledged", "key": key, "line": number}


def charge(key, attempt, outcome="committed"):
    """With no outcome, the attempt's worker was killed."""
    own = {"key": key, "attempt": attempt, "at": 1}
    ends = [{"kind": "attempt", "outcome": outcome, **own}] if outcome else []
    return [{"kind": "charged", **own}, *ends]


def line(number, key, attempt, *, after=0):
    """Its attempt read the accounts as they are `after` so many transfers."""
    return (number, key, 0, 1, 5, attempt, OPENING_GOLD - 5 * after, OPENING_GOLD + 5 * after)


def moved(transfers):
    return {0: -5 * transfers, 1: 5 * transfers}


FIRST = [sent("k"), *charge("k", "a"), acknowledged("k", 7)]
SECOND = [sent("l"), *charge("l", "b"), acknowledged("l", 8)]
LINE = line(7, "k", "a")

# What two attempts leave behind if neither sees the other's commit, and what the checker calls it.
RACES = {
    LOST_UPDATE: ([*FIRST, *SECOND], [LINE, line(8, "l", "b")], moved(1)),
    TWICE: ([*FIRST, *charge("k", "b")], [LINE, line(8, "k", "b", after=1)], moved(2)),
}


@pytest.mark.parametrize(
    ("events", "ledger", "changes", "expected"),
    [
        (FIRST, [LINE], moved(1), []),
        ([*FIRST, *SECOND], [line(8, "l", "b", after=1), LINE], moved(2), []),
        (FIRST, [LINE], {0: -5}, ["a balance disagrees with the ledger"]),
        *[(*race, [promise]) for promise, race in RACES.items()],
        ([sent("k"), acknowledged("k", 7)], [], {}, ["an acknowledged transfer is missing"]),
        ([sent("k")], [], {}, ["a request was never answered"]),
        ([], [LINE], moved(1), ["a transfer that nobody sent"]),
        ([{"kind": "crashed", "error": "KeyReused"}], [], {}, ["a worker crashed"]),
    ],
)
def test_the_money(events, ledger, changes, expected):
    assert [*checked(span("none"), *events, ledger=ledger, changes=changes)[1]] == expected


@pytest.mark.parametrize("promise", RACES)
@pytest.mark.parametrize(
    ("setup", "fault", "failovers", "ran_out", "excuse"),
    [
        (ONE_SERVER, "pause_holder", 0, True, "a lease ran out"),
        (ONE_SERVER, "pause_holder", 0, False, None),
        (ONE_SERVER, "restart", 0, False, None),
        (ONE_SERVER, "restart", 0, True, None),  # it is over long before a lease is
        (MIXED, "restart", 0, False, "a worker of 0.2 came in between"),
        (MIXED, "close_idle", 0, False, None),
        (QUORUM, "freeze", 0, True, None),
        (SENTINEL, "lagging_failover", 1, False, None),
        (SENTINEL, "lagging_failover", 1, True, "a lease ran out"),
        (SENTINEL, "split_brain", 1, False, "a replaced primary still answered"),
    ],
)
def test_the_lock_alone_needs_an_excuse_and_checked_commits_have_none(
    promise, setup, fault, failovers, ran_out, excuse
):
    events, ledger, changes = RACES[promise]
    blocks = [*block("a", 1, 5, valid_until=2, lost=True, ran_out=ran_out), *block("b", 3, 4)]
    history = [span(fault, failovers=failovers), *blocks, *events]
    books = {"setup": setup, "ledger": ledger, "changes": changes}

    counts, broken = checked(*history, is_checked=False, **books)
    assert [*broken] == ([] if excuse else [promise])
    assert not excuse or any(name.endswith(f"after {fault}, as {excuse}") for name in counts)
    assert [*checked(*history, is_checked=True, **books)[1]] == [promise]


def test_an_overlap_excuses_only_its_own_two_attempts():
    events, ledger, changes = RACES[LOST_UPDATE]
    paused = block("a", 1, 5, valid_until=2, lost=True, ran_out=True)
    history = [span("pause_holder"), *paused, *block("c", 3, 4), *block("b", 6, 7), *events]
    assert [*checked(*history, is_checked=False, ledger=ledger, changes=changes)[1]] == [
        LOST_UPDATE
    ]


@pytest.mark.parametrize(
    ("payment", "outcome", "expected"),
    [
        ("plain", None, []),
        ("plain", "LockLost", []),
        ("plain", "OperationalError", []),
        ("plain", "replayed", ["a card was charged twice for no reason"]),
        ("claim_first", None, ["a claimed key was charged twice"]),
        ("claim_first", "LockLost", ["a claimed key was charged twice"]),
    ],
)
def test_a_second_charge(payment, outcome, expected):
    events = [span("kill_holder"), sent("k", payment), *charge("k", "b", outcome), *FIRST[1:]]
    counts, broken = checked(*events, ledger=[LINE], changes=moved(1))
    assert [*broken] == expected
    assert counts["double charges" if payment == "plain" else "double claimed charges"] == 1


@pytest.mark.parametrize(
    ("payment", "expected"), [("plain", ["a transfer has no charge"]), ("claim_first", [])]
)
def test_only_a_claimed_key_may_lack_its_charge(payment, expected):
    events = [sent("k", payment), acknowledged("k", 7)]
    counts, broken = checked(*events, ledger=[LINE], changes=moved(1))
    assert (counts[f"{payment} payments never charged"], [*broken]) == (1, expected)
