"""Reads a run's history and its database, and says which promises were broken.

A run passes only if all of this holds.

The lock. Two blocks of one user *overlap* if they ran at the same time. That alone is allowed, as
a handler is never stopped. An overlap is *both valid* if both leases read `locked` at one moment,
and *unreported* if both blocks were left and neither lease then read `lost`.

1. An overlap may be both valid or unreported only if Redis may have forgotten a lock between the
   first of the two requests and the second entry. That is so in these cases alone:
   - A primary came back empty. In a `Quorum`, not even that counts.
   - Redis was seen to fail over, and `replicas` is 0.
   - Redis was seen to fail over, and one replica could confirm what another lacked. None can if
     `replicas` is all of them, or in the failover of a fault that stops them all at once.
2. Even then the grace must keep the two apart, unless the primary was replaced while it still ran,
   or one of the two is a worker of 0.2.
3. A worker of 0.2 explains an unreported overlap only if one of the two releases got no answer
   while its lease lasted.

The money:

4. Each transfer read the gold that the one before it had written, and each account has what the
   last one wrote. No key is in the ledger twice, and no line is there that a client did not send.
5. Every request was acknowledged in the end. Each acknowledgement, also of a repeat, names a line
   of the ledger that has its transfer.
6. With checked commits, nothing excuses a breach of 4. With the lock alone, an update may be lost
   or a key applied twice only by two blocks that overlapped, and only if 1 and 2 allow that, if a
   worker of 0.2 can have kept one from reclaiming, or if one's lease ran out during a fault that
   can keep it from Redis for so long. These are counted.

The payment, which no rollback undoes:

7. With `claim_first`, no card is charged twice for one key.
8. Without it, every transfer has its charge, and a further charge is that of an attempt that was
   killed, refused or failed by the database, or that 6 excuses. These are counted.

And the run itself:

9. No worker met an error other than `LockBusy`, `LockUnavailable`, `LockLost` or the database's
   `OperationalError`. The campaign also fails a run unless every worker gets a lock again
   after each fault.
"""

from collections import Counter, defaultdict

from .blocks import blocks_in, idle_time, overlaps_among
from .money import check_money, check_payments

KILLS_THE_PRIMARY = {"kill", "lagging_failover", "quick_failover", "lagging_replica"}
STOPS_ALL_REPLICAS = {"kill", "lagging_failover", "quick_failover", "split_brain"}
CAN_OUTLAST_A_LEASE = {"pause_holder", "partition", "freeze", "silence_idle", "kill"}

REPLACED_PRIMARY, WORKER_OF_0_2 = "a replaced primary still answered", "one was a worker of 0.2"


def check(history):
    """Returns the run's counts, and a list of details for each promise that it broke."""
    events = defaultdict(list)
    for event in history:
        events[event["kind"]].append(event)
    blocks, counts, broken = blocks_in(history), Counter(), defaultdict(list)
    (setup,), by_user = events["setup"], defaultdict(list)
    for block in blocks.values():
        by_user[block.user].append(block)
    overlaps = [
        Overlap(*pair, setup, events["span"])
        for own in by_user.values()
        for pair in overlaps_among(own)
    ]
    excuses = {each.name: each.excuse_for_books() for each in overlaps if not setup["is_checked"]}

    for promise, detail in [
        *check_lock(overlaps, counts),
        *check_money(events, excuses, counts),
        *check_payments(events, counts),
        *[("a worker crashed", crash["error"]) for crash in events["crashed"]],
    ]:
        broken[promise].append(detail)

    counts.update(f"outcome: {event['outcome']}" for event in events["attempt"])
    counts.update(f"fault: {span['fault']}" for span in events["span"] if span["fault"] != "none")
    counts["faults"] = sum(span["fault"] != "none" for span in events["span"])
    counts["failovers"] = sum(span["failovers"] for span in events["span"])
    counts["holds"], counts["reclaims"] = len(blocks), len(events["reclaimed"])
    counts["unavailable"] = sum(idle_time(own) / len(by_user) for own in by_user.values())
    for strike in events["strike"]:
        counts["inside a hold"] += any(b.start <= strike["at"] <= b.end for b in blocks.values())
    return dict(counts), dict(broken)


def check_lock(overlaps, counts):
    for overlap in overlaps:
        counts["overlaps"] += 1
        earlier, later, excuse = overlap.earlier, overlap.later, overlap.excuse
        if later.start <= min(earlier.valid_until, later.valid_until):
            counts.update(["both valid", f"both valid after {overlap.fault}, as {excuse}"])
            if excuse is None:
                yield "two valid leases overlapped", str(overlap)
        if earlier.was_told is False and later.was_told is False:
            counts.update(["unreported", f"unreported after {overlap.fault}, as {excuse}"])
            were_answered = earlier.was_answered and later.was_answered
            if excuse is None or (excuse == WORKER_OF_0_2 and were_answered):
                yield "an overlap went unreported", str(overlap)


class Overlap:
    def __init__(self, earlier, later, setup, spans):
        self.earlier, self.later, self._setup = earlier, later, setup
        self.name = frozenset([earlier.attempt, later.attempt]), earlier.user
        first_asked = min(earlier.asked, later.asked)
        self._spans = [s for s in spans if first_asked <= s["end"] and s["start"] <= later.start]

        self.fault, self.excuse = self._spans[-1]["fault"], None  # why Redis let the later one in
        forgetful = self._forgetful = [span for span in self._spans if may_forget(setup, span)]
        if replaced := [span for span in forgetful if has_other_failover(span, KILLS_THE_PRIMARY)]:
            self.fault, self.excuse = replaced[-1]["fault"], REPLACED_PRIMARY
        elif forgetful and (earlier.is_of_0_2 or later.is_of_0_2):
            self.fault, self.excuse = forgetful[-1]["fault"], WORKER_OF_0_2

    def excuse_for_books(self):
        """Why the lock alone could not keep the two apart, or None if it should have."""
        long = [span for span in self._spans if can_outlast_a_lease(self._setup, span)]
        ran_out = self.earlier.ran_out or self.later.ran_out
        if long and ran_out and self.excuse != WORKER_OF_0_2:  # which would not have waited anyway
            return f"after {long[-1]['fault']}, as a lease ran out"
        if self.excuse:
            return f"after {self.fault}, as {self.excuse}"
        # A worker of 0.2 that comes and goes during the grace keeps the holder from reclaiming.
        if self._forgetful and self._setup["is_mixed"] and self.earlier.was_told:
            return f"after {self._forgetful[-1]['fault']}, as a worker of 0.2 came in between"
        return None

    def __str__(self):
        return f"after {[span['fault'] for span in self._spans]}: {self.earlier} and {self.later}"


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


def can_outlast_a_lease(setup, span):
    if setup["store"] == "quorum" and span["fault"] in ("kill", "freeze"):
        return False  # two of its servers go on
    # After a restart, replicas must copy the primary anew, and a cluster's node waits for 2 s.
    if span["fault"] == "restart" and (setup["replicas"] or setup["store"] == "cluster"):
        return True
    return span["fault"] in CAN_OUTLAST_A_LEASE or span["failovers"] > 0
