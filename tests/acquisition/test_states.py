"""The table of transitions, as a whole."""

import re

from tests.support.manual import ROOT
from userlock._acquisition.states import OVER, RUNNING, TRANSITIONS, State


def reachable_from(start):
    found = {start}
    while more := {new for (old, _), new in TRANSITIONS.items() if old in found} - found:
        found |= more
    return found


def test_every_state_is_reached_and_leads_to_the_release():
    assert reachable_from(State.WAITING) == set(State)
    assert [state for state in State if State.RELEASED not in reachable_from(state)] == []


def test_loss_and_the_end_are_final():
    assert reachable_from(State.LOST) & RUNNING == {State.LOST}
    assert set().union(*map(reachable_from, OVER)) == OVER


def test_the_manuals_diagram_is_the_table():
    page = (ROOT / "docs" / "internals.md").read_text()
    arrows = re.findall(r"^ +(\w+) --> (\w+): (\w+)$", page, re.MULTILINE)
    assert {(old.lower(), step): new.lower() for old, new, step in arrows} == TRANSITIONS
