"""Reads a campaign's history, and counts what went wrong."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass

from tests.support.manual import ROOT, examples_in

IDLE_AFTER = 0.25  # every user is asked for far more often than this


@dataclass
class Block:
    user: int
    fence: int | None
    start: float
    end: float | None = None
    valid_until: float = 0  # the last moment at which it read `lease.locked`
    was_told: bool | None = None  # None: it was killed first
    was_answered: bool = True  # its release, while its lease lasted
    granted_by: str = ""


@dataclass
class Findings:
    holds: int
    overlaps: list  # pairs of one user's blocks that ran at the same time
    valid_overlaps: list  # those in which both leases read `locked`
    unreported: list  # those after which neither lease read `lost`
    lost_updates: int
    lost_updates_fenced: int | None
    unavailable: float  # seconds for the average user


def read_history(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def check(history):
    by_user = defaultdict(list)
    blocks = blocks_in(history)
    for block in sorted(blocks.values(), key=lambda block: block.start):
        by_user[block.user].append(block)
    overlaps = [pair for each in by_user.values() for pair in overlaps_among(each)]
    has_fences = all(block.fence for block in blocks.values())
    end = history[-1]["at"]
    return Findings(
        holds=len(blocks),
        overlaps=overlaps,
        valid_overlaps=[(a, b) for a, b in overlaps if b.start < min(a.valid_until, b.valid_until)],
        unreported=[(a, b) for a, b in overlaps if a.was_told is False and b.was_told is False],
        lost_updates=lost_updates(history, blocks, fenced=False),
        lost_updates_fenced=lost_updates(history, blocks, fenced=True) if has_fences else None,
        unavailable=sum(idle_time(each, end) for each in by_user.values()) / len(by_user),
    )


def blocks_in(history):
    blocks = {}
    for event in history:
        if event["kind"] == "read":
            blocks[event["hold"]] = Block(event["user"], event["fence"], event["at"])
        elif event["kind"] == "write":
            blocks[event["hold"]].end = event["at"]
            blocks[event["hold"]].valid_until = event["valid_until"]
        elif event["kind"] == "left":
            blocks[event["hold"]].was_told = event["lost"]
            blocks[event["hold"]].was_answered = event["answered"]
            blocks[event["hold"]].granted_by = event["granted_by"]
        elif event["kind"] == "killing":
            for name, block in blocks.items():
                if block.end is None and name.startswith(f"{event['pid']}-"):
                    block.end = event["at"]
    for block in blocks.values():
        block.end = block.end or block.start  # it entered just as it was killed
    return blocks


def overlaps_among(blocks):
    running = []
    for block in blocks:
        running = [earlier for earlier in running if earlier.end > block.start]
        yield from ((earlier, block) for earlier in running)
        running.append(block)


def why_untold(earlier, later):
    """Which of the manual's two cases explains an unreported overlap, if either does."""
    if earlier.granted_by != later.granted_by:
        return "a replaced primary still answered"
    return None if earlier.was_answered else "a release got no answer"


def idle_time(blocks, end):
    """Time in which the user had no request running under a valid lease."""
    idle, busy_until = 0, blocks[0].start
    for start, until in [*((block.start, block.valid_until) for block in blocks), (end, end)]:
        if start - busy_until > IDLE_AFTER:
            idle += start - busy_until
        busy_until = max(busy_until, start, until)
    return idle


def lost_updates(history, blocks, *, fenced):
    """Replays every read and write, in order, through the manual's own SQL."""
    sql = {}
    exec(examples_in(ROOT / "docs" / "guarantees.md")[0], sql)
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.execute("CREATE TABLE wallet (id, gold, fence)")
        users = {(block.user,) for block in blocks.values()}
        db.executemany("INSERT INTO wallet VALUES (?, 0, 0)", users)
        seen, accepted = {}, 0
        for event in sorted(history, key=lambda event: event["at"]):
            if event["kind"] in ("read", "write"):
                block = blocks[event["hold"]]
                row = (db, block.user, block.fence if fenced else 0)
                if event["kind"] == "read":
                    seen[event["hold"]] = sql["read_gold"](*row)
                else:
                    accepted += sql["write_gold"](*row, seen.pop(event["hold"]) + 1)
        return accepted - db.execute("SELECT sum(gold) FROM wallet").fetchone()[0]
