"""The checker's rules for the books and for the payments. Each yields the promises broken."""

from collections import defaultdict
from typing import NamedTuple

from .settings import ACCOUNTS, OPENING_GOLD, owner_of

WHY_UNCOMMITTED = {
    None: "its worker was killed",
    "LockLost": "its commit was refused",
    "OperationalError": "the database failed",
}


class Line(NamedTuple):
    number: int
    key: str
    source: int
    target: int
    amount: int
    attempt: str
    source_had: int
    target_had: int


def ledger_of(events):
    (books,) = events["books"]
    return sorted(Line(*row) for row in books["ledger"])


def check_money(events, excuses, counts):
    """`excuses` has the reason why two attempts overlapped on a user, where that is allowed."""

    def judge(promise, name, line, rival, account):
        excuse = rival and excuses.get(
            (frozenset([line.attempt, rival.attempt]), owner_of(account))
        )
        counts.update([name, f"{name} {excuse or 'without a reason'}"])
        return [] if excuse else [(promise, f"on account {account}: {line} after {rival}")]

    sent = {e["key"]: (e["source"], e["target"], e["amount"]) for e in events["sent"]}
    gold, last_line = dict.fromkeys(range(ACCOUNTS), OPENING_GOLD), {}
    lines = defaultdict(list)
    for line in ledger_of(events):
        if sent.get(line.key) != (line.source, line.target, line.amount):
            yield "a transfer that nobody sent", line.key
        for first in lines[line.key][:1]:
            yield from judge("a key was applied twice", "applied twice", line, first, line.source)
        lines[line.key].append(line)
        for account, had, change in [
            (line.source, line.source_had, -line.amount),
            (line.target, line.target_had, line.amount),
        ]:
            if had != gold[account]:
                rival = last_line.get(account)
                yield from judge("an update was lost", "lost updates", line, rival, account)
            gold[account], last_line[account] = had + change, line

    accounts = dict(events["books"][0]["accounts"])
    for account in [each for each in gold if accounts.get(each) != gold[each]]:
        detail = f"account {account} has {accounts.get(account)}, not {gold[account]}"
        yield "a balance disagrees with the ledger", detail
    for event in events["acknowledged"]:
        if event["line"] not in [line.number for line in lines[event["key"]]]:
            yield "an acknowledged transfer is missing", event["key"]
    for key in sent.keys() - {event["key"] for event in events["acknowledged"]}:
        yield "a request was never answered", key
    counts["transfers"] = len(sent)


def check_payments(events, counts):
    charges, committed = defaultdict(list), defaultdict(list)
    for event in events["charged"]:
        charges[event["key"]].append(event)
    for line in ledger_of(events):
        committed[line.key].append(line.attempt)
    outcomes = {event["attempt"]: event["outcome"] for event in events["attempt"]}

    def fault_during(charge):
        return next(span["fault"] for span in events["span"] if charge["at"] <= span["end"])

    for key, payment in {event["key"]: event["payment"] for event in events["sent"]}.items():
        counts[f"{payment} payments"] += 1
        counts[f"{payment} payments never charged"] += not charges[key]
        if payment == "claim_first":  # it has no charge if its attempt failed just after the claim
            if len(charges[key]) > 1:
                counts["double claimed charges"] += len(charges[key]) - 1
                yield "a claimed key was charged twice", key
            continue
        if set(committed[key]) - {charge["attempt"] for charge in charges[key]}:
            yield "a transfer has no charge", key
        for charge in [each for each in charges[key] if each["attempt"] not in committed[key][:1]]:
            why = WHY_UNCOMMITTED.get(outcomes.get(charge["attempt"]))
            why = "it was applied twice" if charge["attempt"] in committed[key] else why
            counts.update(["double charges", f"double charges as {why}"])
            counts[f"double charges after {fault_during(charge)}"] += 1
            if why is None:
                yield "a card was charged twice for no reason", key
