"""What only the server can say about the open transaction."""

from collections.abc import Collection
from typing import NamedTuple

from .dialects import POSTGRESQL
from .driver import Driver, text_of

ANY_FUNCTION = "*"  # stands for work that userlock could not see


class Status(NamedTuple):
    has_written: bool
    is_read_only: bool
    keeps_snapshot: bool  # its reads do not see what others have committed since its first


def status_on_postgresql(driver: Driver) -> Status:
    """A transaction gets an id with its first write or row lock."""
    ((transaction_id, read_only, isolation),) = driver.query(
        "SELECT txid_current_if_assigned(), current_setting('transaction_read_only'), "
        "current_setting('transaction_isolation')"
    )
    is_read_only = text_of(read_only) == "on"
    return Status(transaction_id is not None, is_read_only, _keeps_snapshot(isolation))


def keeps_snapshot(driver: Driver) -> bool:
    if driver.dialect is POSTGRESQL:
        return status_on_postgresql(driver).keeps_snapshot
    # MySQL and MariaDB name the variable differently, and each skips the other's comment.
    statement = "SELECT /*!50720 @@transaction_isolation */ /*M! @@tx_isolation */"
    return _keeps_snapshot(driver.query(statement)[0][0])


def has_stored_function_on_mysql(driver: Driver, names: Collection[str]) -> bool:
    """MySQL can't say whether a transaction has written, and lets any stored function write."""
    if ANY_FUNCTION in names:
        return True
    statement = (
        "SELECT 1 FROM information_schema.routines WHERE routine_type = 'FUNCTION' AND "
        f"({' OR '.join(['routine_name LIKE ?'] * len(names))}) LIMIT 1"
    )
    return bool(driver.query(statement, [*names]))  # a name has "_" for each unusual character


def _keeps_snapshot(isolation: str) -> bool:
    return not text_of(isolation).upper().endswith("COMMITTED")
