"""Runs the campaign on every set-up at once, prints a table, and fails on a broken promise."""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .campaign import Campaign
from .checker import check, why_untold
from .setups import SETUPS

BROKEN = "a broken lock"
HEADINGS = "Set-up, Faults, Holds, Overlaps, Both valid, Unreported, Lost updates, With a fence"


def run(name, count, seed):
    with tempfile.TemporaryDirectory() as folder:
        setup = SETUPS["Quorum" if name == BROKEN else name](Path(folder))
        campaign = Campaign(setup, Path(folder), seed, is_broken=name == BROKEN)
        history = campaign.run(4, ["pause_holder"]) if name == BROKEN else campaign.run(count)
    return check(history), [event for event in history if event["kind"] == "fault"]


def causes_of(pairs, faults):
    def fault_before(moment):
        return next((each["name"] for each in faults[::-1] if each["at"] <= moment), "no fault")

    return Counter(fault_before(later.start) for _, later in pairs)


def broken_promises(name, found, faults):
    if name == BROKEN:
        return [] if found.unreported and found.lost_updates else ["the checker did not catch it"]
    # Only a server that forgets can let two valid leases overlap, and in a Quorum not even that.
    may_forget = {"kill", "freeze", "restart", "lagging_failover", "split_brain"}
    excused = {"Quorum": set(), "Sentinel, replicas=1": {"restart"}}.get(name, may_forget)
    overlaps = causes_of([*found.valid_overlaps, *found.unreported], faults)
    broken = [f"leases overlapped after {each}" for each in overlaps.keys() - excused]
    broken += [f"nobody was told of {pair}" for pair in found.unreported if not why_untold(*pair)]
    return broken + ["a fenced update was lost"] * bool(found.lost_updates_fenced)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, help="for each set-up (default: one of each kind)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setup", action="append", choices=[*SETUPS, BROKEN])
    given = parser.parse_args()
    names = given.setup or [*SETUPS, BROKEN]
    with ProcessPoolExecutor(len(names)) as pool:
        runs = {name: pool.submit(run, name, given.faults, given.seed) for name in names}

    print(f"| {HEADINGS.replace(',', ' |')} | Unavailable per fault |\n{'|---' * 9}|")
    remarks, failures = [], []
    for name, future in runs.items():
        if error := future.exception():  # the other set-ups' results still count
            failures.append(f"FAILED: {name}: {''.join(traceback.format_exception(error))}")
            continue
        found, faults = future.result()
        pairs = {"both valid": found.valid_overlaps, "unreported": found.unreported}
        fenced = "no fence" if found.lost_updates_fenced is None else found.lost_updates_fenced
        cells = [name, len(faults), f"{found.holds:,}", len(found.overlaps)]
        cells += [*map(len, pairs.values()), found.lost_updates, fenced]
        print("|", " | ".join(map(str, cells)), f"| {found.unavailable / len(faults):.2f} s |")
        remarks += [f"{name}, {k}: {dict(causes_of(v, faults))}" for k, v in pairs.items() if v]
        if found.unreported and name != BROKEN:
            remarks.append(f"  since {dict(Counter(why_untold(*p) for p in found.unreported))}")
        failures += [f"FAILED: {name}: {each}" for each in broken_promises(name, found, faults)]
    print("", *remarks, *failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
