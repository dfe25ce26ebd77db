"""The verdict on each piece, and the table of those that completed."""

from collections import Counter

from .pieces import BROKEN
from .setups import SETUPS

COLUMNS = {
    "Faults": "faults",
    "Transfers": "transfers",
    "Overlaps": "overlaps",
    "Both valid": "both valid",
    "Unreported": "unreported",
    "Commits refused": "outcome: LockLost",
    "Wrong balances": "wrong balances",
    "Applied twice": "applied twice",
}


def failures_of(result):
    if result is None:
        return ["it has not completed"]
    if "error" in result:
        return [result["error"]]
    if result["breakage"]:
        expected = BROKEN[result["breakage"]][1]
        return [] if expected in result["broken"] else [f"the checker did not say: {expected}"]
    return [
        f"{what} ({len(details)}), as {details[0]}" for what, details in result["broken"].items()
    ]


def lines_about(results):
    completed = [result for result in results if result and "counts" in result]
    totals = {setup: Counter() for setup in SETUPS}
    for result in completed:
        if not result["breakage"]:
            totals[result["setup"]].update(result["counts"])
    totals = {SETUPS[setup][0]: counts for setup, counts in totals.items() if counts}

    yield f"| Set-up | {' | '.join(COLUMNS)} | Unavailable, a fault |"
    yield f"{'|---' * (len(COLUMNS) + 2)}|"
    for title, counts in totals.items():
        cells = " | ".join(f"{counts[name]:,}" for name in COLUMNS.values())
        yield f"| {title} | {cells} | {counts['unavailable'] / counts['faults']:.1f} s |"

    whole = sum(totals.values(), Counter())
    yield ""
    yield f"{whole['faults']:,} faults, of which {whole['inside a hold']:,} struck inside a hold."
    yield f"{whole['failovers']:,} failovers, {whole['holds']:,} holds."
    yield f"Faults: {_listed(whole, 'fault: ')}."
    yield f"Tries: {_listed(whole, 'outcome: ')}."
    for title, counts in totals.items():
        for kind in ("both valid", "unreported"):
            if counts[kind]:
                yield f"{title}, {kind}: {_listed(counts, f'{kind} ')}."
    for result in completed:
        if result["breakage"]:
            found = "; ".join(f"{what} ({len(each)})" for what, each in result["broken"].items())
            yield f"With the {result['breakage']} broken on purpose: {found or 'nothing'}."


def _listed(counts, prefix):
    names = sorted(name for name in counts if name.startswith(prefix))
    return "; ".join(f"{counts[name]:,} {name.removeprefix(prefix)}" for name in names)
