"""The last step of a writing transaction: its receipts, its versions, and whether it may commit."""

from collections.abc import Mapping

from . import versions
from .dialects import POSTGRESQL, is_read_only, is_serialization_failure
from .driver import Driver
from .receipts import Receipt
from .versions import Rows, Versions


def check_commit(
    driver: Driver, holds: Mapping[Versions, bool], receipts: Mapping[Receipt, Versions]
) -> list[Versions]:
    """Returns the holds for which it must be rolled back. If there is none, it may commit.

    `holds` says for each whether the transaction's snapshot is as new as the hold's own read.
    """
    if refused := [h for h in holds if h.is_refused or (h.is_enforced and not holds[h])]:
        return refused
    try:
        return _write_and_compare(driver, holds, receipts)
    except Exception as error:
        # On PostgreSQL the error has undone the transaction, which the caller must hear of.
        if is_read_only(error) and driver.dialect is not POSTGRESQL:
            return []
        if not is_serialization_failure(error):
            raise
        # The failure stays the database's, so that the handler's own retry runs. But if a rival
        # has committed, that retry would be refused.
        driver.roll_back()
        rows = versions.read(driver, holds, apart=False)
        if refused := [each for each in holds if each.is_enforced and not each.is_unchanged(rows)]:
            return refused
        raise


def _write_and_compare(
    driver: Driver, holds: Mapping[Versions, bool], receipts: Mapping[Receipt, Versions]
) -> list[Versions]:
    # 1. Take each new key. A receipt comes before the versions, as it does when its answer is
    #    added to an open transaction. In another order, two runs of one key could deadlock.
    earlier = [each for each in receipts if each.is_written and not each.is_claimed]
    for receipt, hold in receipts.items():
        if not receipt.is_written and not receipt.write(driver):
            return [hold]

    # 2. Change the versions, and see whether a rival had.
    rows = _write_versions(driver, [*holds])
    outdated = {h for h in holds if not (rows and holds[h] and h.is_unchanged(rows[0]))}
    if refused := [each for each in holds if each in outdated and each.is_enforced]:
        return refused

    # 3. A receipt that went with an earlier commit is written again, unless the user's version
    #    shows that that commit went through.
    for receipt in earlier:
        hold = receipts[receipt]
        is_there = rows and rows[0][hold.ids[0]].version == receipt.written_with
        if not is_there and not receipt.write(driver):
            return [hold]

    for receipt, hold in receipts.items():
        receipt.may_be_committed = True
        receipt.written_with = rows[1][hold.ids[0]].version if rows else None
    for hold in holds:
        if rows:
            hold.note_commit(*rows)
        if hold in outdated:
            hold.note_conflict()
    return []


def _write_versions(driver: Driver, holds: list[Versions]) -> tuple[Rows, Rows] | None:
    """Returns None if the snapshot is too old to change them, and no hold enforces."""
    if driver.dialect is not POSTGRESQL or True in [each.is_enforced for each in holds]:
        return versions.write(driver, holds)
    # Without this, a serialization failure would abort the whole transaction.
    driver.change("SAVEPOINT userlock")
    try:
        return versions.write(driver, holds)
    except Exception as error:
        if not is_serialization_failure(error):
            raise
    driver.change("ROLLBACK TO SAVEPOINT userlock")
    return None
