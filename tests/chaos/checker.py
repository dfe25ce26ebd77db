"""Reads a run's history and its database, and says which promises were broken.

A run passes only if all of this holds.

The money, on every set-up and under every fault:

1. The total is what it was, and each account equals its opening gold plus its lines in the ledger.
2. No key is in the ledger twice, and no line is there that a client did not send.
3. Every request was acknowledged in the end. Each acknowledgement, also of a repeat, names the
   one line of the ledger that has its transfer.

The lock. Two blocks of one user *overlap* if they ran at the same time. That alone is allowed, as
a handler is never stopped. An overlap is *both valid* if both leases read `locked` at one moment,
and *unreported* if both blocks were left and neither lease then read `lost`.

4. An overlap may be both valid or unreported only if Redis may have forgotten a lock between the
   first of the two requests and the second entry. That is so in these cases alone:
   - A primary came back empty. In a `Quorum`, not even that counts.
   - Redis was seen to fail over, and `replicas` is 0.
   - Redis was seen to fail over, and one replica could confirm what another lacked. None can if
     `replicas` is all of them, or in the failover of a fault that stops them all at once.
5. It may be unreported only if, besides, one of the two releases got no answer while its lease
   lasted, or the primary was replaced while it still ran.

And the run itself:

6. No worker met an error other than `LockBusy`, `LockUnavailable`, `LockLost` or the database's
   `OperationalError`. The campaign also fails a run unless every worker gets a lock again
   after each fault.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from .settings import ACCOUNTS, OPENING_GOLD

IDLE_AFTER = 0.25  # every user is asked for far more often than this

KILLS_THE_PRIMARY = {"kill", "lagging_failover", "lagging_replica"}
STOPS_ALL_REPLICAS = {"kill", "lagging_failover", "split_brain"}


@dataclass
class Block:
    hold: str
    pid: int
    user: int
    asked: float
    start: float
    end: float | None = None
    valid_until: float = 0  # the last moment at which it read `lease.locked`
    was_told: bool | None = None  # None: it was killed first
    was_answered: bool = True  # its release, while its lease lasted


def check(history):
    """Returns the run's counts, and a list of details for each promise that it broke."""
    events = defaultdict(list)
    for event in history:
        events[event["kind"]].append(event)
    blocks = sorted(blocks_in(history), key=lambda block: block.start)
    counts, broken = Counter(), defaultdict(list)
    for promise, detail in [*check_money(events, counts), *check_lock(events, blocks, counts)]:
        broken[promise].append(detail)
    for crash in events["crashed"]:
        broken["a worker crashed"].append(crash["error"])

    counts.update(f"outcome: {event['outcome']}" for event in events["attempt"])
    counts.update(f"fault: {span['fault']}" for span in events["span"] if span["fault"] != "none")
    counts["faults"] = sum(span["fault"] != "none" for span in events["span"])
    counts["failovers"] = sum(span["failovers"] for span in events["span"])
    for strike in events["strike"]:
        counts["inside a hold"] += any(each.start <= strike["at"] <= each.end for each in blocks)
    return dict(counts), dict(broken)


def check_money(events, counts):
    (books,) = events["books"]
    sent = {e["key"]: (e["source"], e["target"], e["amount"]) for e in events["sent"]}
    expected, lines = dict.fromkeys(range(ACCOUNTS), OPENING_GOLD), defaultdict(list)
    for line, key, source, target, amount in books["ledger"]:
        expected[source] -= amount
        expected[target] += amount
        lines[key].append(line)
        if sent.get(key) != (source, target, amount):
            yield "a transfer that nobody sent", key

    accounts = dict(books["accounts"])
    if surplus := sum(accounts.values()) - ACCOUNTS * OPENING_GOLD:
        yield "the total is wrong", f"by {surplus}"
    for account, gold in expected.items():
        if accounts.get(account) != gold:
            counts["wrong balances"] += 1
            yield "an update was lost", f"account {account} has {accounts.get(account)}, not {gold}"
    for key in lines:
        if len(lines[key]) > 1:
            counts["applied twice"] += 1
            yield "a key was applied twice", key
    for event in events["acknowledged"]:
        if event["line"] not in lines.get(event["key"], ()):
            yield "an acknowledged transfer is missing", event["key"]
    for key in sent.keys() - {event["key"] for event in events["acknowledged"]}:
        yield "a request was never answered", key
    counts["transfers"] = len(sent)


def check_lock(events, blocks, counts):
    (setup,), by_user = events["setup"], defaultdict(list)
    for block in blocks:
        by_user[block.user].append(block)
    counts["holds"] = len(blocks)
    for own in by_user.values():
        counts["unavailable"] += idle_time(own) / len(by_user)
        for earlier, later in overlaps_among(own):
            counts["overlaps"] += 1
            first_asked = min(earlier.asked, later.asked)
            spans = [
                s for s in events["span"] if first_asked <= s["end"] and s["start"] <= later.start
            ]
            excuses = [span for span in spans if may_forget(setup, span)]
            faults = [span["fault"] for span in excuses or spans]
            detail = f"after {faults}: {earlier} and {later}"

            if later.start <= min(earlier.valid_until, later.valid_until):
                counts.update(["both valid", f"both valid after {faults[-1]}"])
                if not excuses:
                    yield "two valid leases overlapped", detail
            if earlier.was_told is False and later.was_told is False:
                reason = why_untold(earlier, later, excuses)
                counts.update(["unreported", f"unreported after {faults[-1]}, as {reason}"])
                if reason is None:
                    yield "an overlap went unreported", detail


def may_forget(setup, span):
    if setup["store"] == "quorum":
        return False
    if span["fault"] == "restart" or (span["fault"] == "kill" and not setup["followers"]):
        return True
    if not span["failovers"] or setup["replicas"] == setup["followers"]:
        return False
    return not setup["replicas"] or has_other_failover(span, STOPS_ALL_REPLICAS)


def has_other_failover(span, faults):
    """Each of `faults` accounts for one failover. Redis may add more, as under load."""
    return span["failovers"] > (span["fault"] in faults)


def why_untold(earlier, later, excuses):
    if excuses and not (earlier.was_answered and later.was_answered):
        return "a release got no answer"
    if any(has_other_failover(span, KILLS_THE_PRIMARY) for span in excuses):
        return "a replaced primary still answered"
    return None


def blocks_in(history):
    blocks, killed_at = {}, {}
    for event in history:
        block = blocks.get(event.get("hold"))
        if event["kind"] == "entered":
            facts = [event[name] for name in ("hold", "pid", "user", "asked", "at")]
            blocks[event["hold"]] = Block(*facts)
        elif event["kind"] == "ended":
            block.end, block.valid_until = event["at"], event["valid_until"]
        elif event["kind"] == "left":
            block.was_told, block.was_answered = event["lost"], event["answered"]
        elif event["kind"] == "killing":
            killed_at[event["pid"]] = event["at"]
    for block in blocks.values():
        if block.end is None:
            block.end = max(block.start, killed_at[block.pid])
    return blocks.values()


def overlaps_among(blocks):
    running = []
    for block in blocks:
        running = [earlier for earlier in running if earlier.end > block.start]
        yield from ((earlier, block) for earlier in running)
        running.append(block)


def idle_time(blocks):
    """Time in which the user had no request running under a valid lease."""
    idle, busy_until = 0, blocks[0].start
    for block in blocks:
        if block.start - busy_until > IDLE_AFTER:
            idle += block.start - busy_until
        busy_until = max(busy_until, block.start, block.valid_until)
    return idle
