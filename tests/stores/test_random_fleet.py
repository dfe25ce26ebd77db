"""Processes take random scopes of random users while some of them are killed."""

import json
from collections import Counter

from tests.support import until
from tests.support.model import Ask, conflict

LEASE = 1.5
WAIT = 15  # outlasts what all the kills together can cost, so none explains a timeout


def overlaps_in(events):
    """Counts the pairs of blocks that ran at once on one user, by whether they conflict."""
    inside, overlaps = {}, Counter()
    for kind, (pid, thread), *details in events:
        if kind == "enter":
            users, resources, shared = details
            ask = Ask(resources and frozenset(resources), shared, 0, 0)
            for other_users, other in inside.values():
                if set(users) & other_users:
                    overlaps["conflicting" if conflict(ask, other) else "allowed"] += 1
            inside[pid, thread] = set(users), ask
        elif kind == "exit":
            del inside[pid, thread]
        elif kind == "killed":
            inside = {name: block for name, block in inside.items() if name[0] != pid}
    return overlaps


def test_the_checker_sees_a_conflict():
    events = [["enter", [1, 0], [0, 1], ["a"], False], ["enter", [2, 0], [1], None, True]]
    assert overlaps_in(events) == {"conflicting": 1}


def test_no_conflicting_overlap_and_no_timeout(run, server, tmp_path):
    log = tmp_path / "events"
    log.touch()

    def start(seed):
        program = run("random_holds", server.url, seed, str(log), LEASE, WAIT, patched=seed % 2)
        assert program.hear() == "ready"
        return program

    def until_more_holds():
        goal = log.read_bytes().count(b"exit") + 250
        until(lambda: log.read_bytes().count(b"exit") >= goal, patience=40)

    fleet = [start(seed) for seed in range(4)]
    for _ in range(2):
        until_more_holds()
        victim = fleet.pop(0)
        victim.kill()
        with log.open("a") as events:
            print(json.dumps(["killed", [victim.process.pid, 0]]), file=events)
    until_more_holds()
    for program in fleet:
        program.tell("stop")
    for program in fleet:
        program.finish()

    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert {kind for kind, *_ in events} == {"enter", "exit", "killed"}
    overlaps = overlaps_in(events)
    assert overlaps["conflicting"] == 0
    assert overlaps["allowed"] > 0
