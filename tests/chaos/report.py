"""The verdict on each piece, and the tables of those that completed."""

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
    "Lost updates": "lost updates",
    "Applied twice": "applied twice",
    "Double charges": "double charges",
}
BANKS = {True: "With checked commits", False: "With the lock alone"}


def failures_of(result):
    if result is None:
        return ["it has not completed"]
    if "error" in result:
        return [result["error"]]
    if result["breakage"]:
        missed = [each for each in BROKEN[result["breakage"]][1] if each not in result["broken"]]
        return [f"the checker did not say: {each}" for each in missed]
    return [
        f"{what} ({len(details)}), as {details[0]}" for what, details in result["broken"].items()
    ]


def lines_about(results):
    completed = [result for result in results if result and "counts" in result]
    totals = {is_checked: {setup: Counter() for setup in SETUPS} for is_checked in BANKS}
    for result in completed:
        if not result["breakage"]:
            totals[result["is_checked"]][result["setup"]].update(result["counts"])
    checked, alone = (sum(totals[is_checked].values(), Counter()) for is_checked in BANKS)

    yield from _table(["The campaign", "Count"], _summary(checked + alone))
    for is_checked, by_setup in totals.items():
        columns = {k: v for k, v in COLUMNS.items() if is_checked or k != "Commits refused"}
        rows = [
            [SETUPS[setup][0], *[counts[name] for name in columns.values()], _unavailable(counts)]
            for setup, counts in by_setup.items()
            if counts
        ]
        yield from _table([BANKS[is_checked], *columns, "Unavailable, a fault"], rows)
    kinds = ["both valid", "unreported"]
    yield from _causes("Two leases were valid", checked + alone, kinds)
    yield from _causes("The lock alone failed", alone, ["lost updates", "applied twice"])
    plain = ["plain payments", "double charges", "plain payments never charged"]
    claimed = [
        "claim_first payments",
        "double claimed charges",
        "claim_first payments never charged",
    ]
    rows = [
        ["The lock alone", *[alone[name] for name in plain]],
        ["`once`", *[checked[name] for name in plain]],
        ["`Once(claim_first=True)`", *[checked[name] for name in claimed]],
    ]
    yield from _table(["Payments", "Keys", "Double charges", "Never charged"], rows)
    causes = _named(checked + alone, "double charges after ")
    rows = [[f"`{n}`", *[c[f"double charges after {n}"] for c in (alone, checked)]] for n in causes]
    yield from _table(["Double charges, by fault", "The lock alone", "`once`"], rows)

    for prefix in ("fault: ", "outcome: ", "double charges as "):
        named = _named(checked + alone, prefix)
        yield f"{prefix.capitalize()}{'; '.join(f'{n} ({c:,})' for n, c in named.items())}."
    for result in completed:
        if result["breakage"]:
            found = "; ".join(f"{what} ({len(each)})" for what, each in result["broken"].items())
            yield f"With the {result['breakage']} broken on purpose: {found or 'nothing'}."


def _summary(counts):
    yield "Faults", counts["faults"]
    yield "Faults that struck inside a hold", counts["inside a hold"]
    yield "Restarts of Redis without its data", counts["fault: restart"]
    yield "Failovers", counts["failovers"]
    yield "Holds", counts["holds"]
    yield "Locks reclaimed from a new primary", counts["reclaims"]


def _unavailable(counts):
    return f"{counts['unavailable'] / counts['faults']:.1f} s"


def _causes(title, counts, kinds):
    rows = []
    for cause in sorted({each for kind in kinds for each in _named(counts, f"{kind} after ")}):
        fault, _, reason = cause.partition(", as ")
        figures = [counts[f"{kind} after {cause}"] for kind in kinds]
        rows.append([f"`{fault}`", reason.capitalize(), *figures])
    return _table([f"{title} after", "Because", *map(str.capitalize, kinds)], rows)


def _named(counts, prefix):
    return {n.removeprefix(prefix): counts[n] for n in sorted(counts) if n.startswith(prefix)}


def _table(header, rows):
    yield f"| {' | '.join(header)} |\n{'|---' * len(header)}|"
    for row in rows:
        yield f"| {' | '.join(cell if isinstance(cell, str) else f'{cell:,}' for cell in row)} |"
    yield ""
