"""The checker's rule, on histories whose faults are known. The short form tries it on real runs."""

import pytest

from .checker import check
from .settings import ACCOUNTS, OPENING_GOLD

ONE_SERVER = {"store": "server", "replicas": 0, "followers": 0}
QUORUM = {"store": "quorum", "replicas": 0, "followers": 0}
SENTINEL = {"store": "sentinel", "replicas": 0, "followers": 2}
ONE_OF_TWO = {"store": "sentinel", "replicas": 1, "followers": 2}
ONE_OF_ONE = {"store": "cluster", "replicas": 1, "followers": 1}

BOTH_VALID, UNREPORTED = "two valid leases overlapped", "an overlap went unreported"


def block(name, start, end, *, valid_until=None, lost=False, answered=True, user=1):
    return [
        {"kind": "entered", "hold": name, "at": start, "asked": start, "user": user, "pid": 41},
        {"kind": "ended", "hold": name, "at": end, "valid_until": valid_until or end},
        {"kind": "left", "hold": name, "at": end, "lost": lost, "answered": answered},
    ]


def span(fault, *, failovers=0, start=0, end=10):
    return {"kind": "span", "fault": fault, "failovers": failovers, "start": start, "end": end}


def checked(*events, setup=ONE_SERVER, ledger=(), changes=None):
    accounts = [(n, OPENING_GOLD + (changes or {}).get(n, 0)) for n in range(ACCOUNTS)]
    books = {"kind": "books", "accounts": accounts, "ledger": ledger}
    return check([{"kind": "setup", **setup}, *events, books])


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
        (ONE_SERVER, "restart", 0, True),
        (ONE_SERVER, "kill", 0, True),
        (ONE_SERVER, "freeze", 0, False),
        (QUORUM, "restart", 0, False),
        (SENTINEL, "freeze", 1, True),
        (SENTINEL, "freeze", 0, False),
        (ONE_OF_TWO, "restart", 0, True),
        (ONE_OF_TWO, "lagging_replica", 1, True),
        (ONE_OF_TWO, "lagging_failover", 1, False),
        (ONE_OF_TWO, "split_brain", 1, False),
        (ONE_OF_TWO, "split_brain", 2, True),
        (ONE_OF_ONE, "bus_partition", 1, False),
        (ONE_OF_ONE, "migration", 0, False),
    ],
)
def test_two_valid_leases_need_a_redis_that_may_forget(setup, fault, failovers, is_allowed):
    blocks = [*block("a", 1, 3, lost=True), *block("b", 2, 4)]
    counts, broken = checked(span(fault, failovers=failovers), *blocks, setup=setup)
    assert (counts["both valid"], [*broken]) == (1, [] if is_allowed else [BOTH_VALID])


def test_a_fault_does_not_excuse_blocks_that_came_after_it():
    spans = [span("restart", end=0.5), span("freeze", start=0.5)]
    assert [*checked(*spans, *block("a", 1, 3, lost=True), *block("b", 2, 4))[1]] == [BOTH_VALID]


@pytest.mark.parametrize(
    ("fault", "failovers", "answered", "is_allowed"),
    [
        ("restart", 0, False, True),
        ("restart", 0, True, False),
        ("split_brain", 1, True, True),
        ("lagging_failover", 1, True, False),
        ("lagging_failover", 2, True, True),
    ],
)
def test_an_unreported_overlap_needs_one_of_two_reasons(fault, failovers, answered, is_allowed):
    blocks = [*block("a", 1, 3, answered=answered), *block("b", 2, 4)]
    counts, broken = checked(span(fault, failovers=failovers), *blocks, setup=SENTINEL)
    assert (counts["unreported"], [*broken]) == (1, [] if is_allowed else [UNREPORTED])


SENT = {"kind": "sent", "key": "k", "source": 0, "target": 1, "amount": 5}
ACKNOWLEDGED = {"kind": "acknowledged", "key": "k", "line": 7}
LINE = (7, "k", 0, 1, 5)


@pytest.mark.parametrize(
    ("events", "ledger", "changes", "expected"),
    [
        ([SENT, ACKNOWLEDGED], [LINE], {0: -5, 1: 5}, []),
        ([SENT, ACKNOWLEDGED], [LINE], {0: -5}, ["the total is wrong", "an update was lost"]),
        ([SENT, ACKNOWLEDGED], [LINE], {}, ["an update was lost"]),
        (
            [SENT, ACKNOWLEDGED],
            [LINE, (8, *LINE[1:])],
            {0: -10, 1: 10},
            ["a key was applied twice"],
        ),
        ([SENT, ACKNOWLEDGED], [], {}, ["an acknowledged transfer is missing"]),
        ([SENT], [], {}, ["a request was never answered"]),
        ([], [LINE], {0: -5, 1: 5}, ["a transfer that nobody sent"]),
        ([{"kind": "crashed", "error": "KeyReused"}], [], {}, ["a worker crashed"]),
    ],
)
def test_the_money(events, ledger, changes, expected):
    assert [*checked(*events, ledger=ledger, changes=changes)[1]] == expected
