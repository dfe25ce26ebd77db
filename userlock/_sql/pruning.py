"""Deletes the rows that are no longer needed, beside live traffic."""

from .dialects import is_serialization_failure
from .driver import Driver, text_of

BATCH = 200
KEEP_VERSIONS_FOR = 7 * 86400


def prune(driver: Driver) -> int:
    """Returns how many rows it deleted. It commits after each batch."""
    now = driver.dialect.now
    receipts = _prune(driver, "userlock_receipts", f"expires_at <= {now}")
    versions = _prune(driver, "userlock_versions", f"written_at < {now} - {KEEP_VERSIONS_FOR}")
    return receipts + versions


def _prune(driver: Driver, table: str, is_old: str) -> int:
    # It walks the primary key, since an index on the time would slow every commit.
    select = f"SELECT id FROM {table} WHERE id > ? AND {is_old} ORDER BY id LIMIT {BATCH}"
    delete = f"DELETE FROM {table} WHERE id = ? AND {is_old}"
    deleted, last = 0, ""
    while ids := [text_of(each) for (each,) in driver.query_apart(select, [last])]:
        try:
            driver.begin()
            # Row by row, and in the order in which commits lock them, so that none deadlocks.
            count = sum([driver.count(delete, [each]) for each in sorted(ids)])
            driver.commit()
            deleted += count
        except BaseException as error:
            driver.roll_back()
            if not is_serialization_failure(error):  # else a commit has just written one of them
                raise
        last = ids[-1]
    return deleted
