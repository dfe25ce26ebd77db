"""The last step of a writing transaction: its receipts, its versions, and whether it may commit."""

from collections.abc import Mapping

from . import versions
from .driver import POSTGRESQL, Driver, is_snapshot_too_old
from .receipts import Receipt
from .versions import Rows, Versions


def check_commit(
    driver: Driver, blocks: Mapping[Versions, bool], receipts: Mapping[Receipt, Versions]
) -> list[Versions]:
    """Returns the blocks for which it must be rolled back. If there is none, it may commit.

    `blocks` says for each whether the transaction's snapshot is as new as the block's own read.
    """
    if refused := [b for b in blocks if b.is_refused or (b.is_enforced and not blocks[b])]:
        return refused
    try:
        return _write_and_compare(driver, blocks, receipts)
    except Exception as error:
        if is_snapshot_too_old(error):
            return [*blocks]
        raise


def _write_and_compare(
    driver: Driver, blocks: Mapping[Versions, bool], receipts: Mapping[Receipt, Versions]
) -> list[Versions]:
    # 1. Claim each new key. A receipt comes before the versions, as it does when its answer is
    #    added to an open transaction. In another order, two runs of one key could deadlock.
    earlier = []
    for receipt, block in receipts.items():
        if receipt.is_written:
            earlier.append(receipt)
        elif not receipt.write(driver):
            return [block]

    # 2. Change the versions, and see whether a rival had.
    rows = _write_versions(driver, [*blocks])
    outdated = [b for b in blocks if not (rows and blocks[b] and b.is_unchanged(rows[0]))]
    if outdated and (refused := [each for each in outdated if each.is_enforced]):
        return refused

    # 3. A receipt that went with an earlier commit is written again, unless the user's version
    #    shows that that commit went through.
    for receipt, block in receipts.items():
        if rows:
            before, after = (each[block.ids[0]].version for each in rows)
            receipt.is_committed |= before == receipt.written_with
            receipt.written_with = after
        if receipt in earlier and not receipt.is_committed and not receipt.write(driver):
            return [block]

    for block in blocks:
        if rows:
            block.note_commit(*rows)
        if block in outdated:
            block.note_conflict()
    return []


def _write_versions(driver: Driver, blocks: list[Versions]) -> tuple[Rows, Rows] | None:
    """Returns None if the snapshot is too old to change them, and no block enforces."""
    if driver.dialect is not POSTGRESQL or any(each.is_enforced for each in blocks):
        return versions.write(driver, blocks)
    driver.change(
        "SAVEPOINT userlock"
    )  # or a serialization failure would abort the whole transaction
    try:
        return versions.write(driver, blocks)
    except Exception as error:
        if not is_snapshot_too_old(error):
            raise
    driver.change("ROLLBACK TO SAVEPOINT userlock")
    return None
