"""Ends a transaction that has only read, so that its next read sees what others have committed."""

from typing import Any

from .dialects import DIALECTS, POSTGRESQL, SQLITE
from .questions import keeps_snapshot, status_on_postgresql
from .transaction import Transaction
from .work import Work


def has_old_snapshot(transaction: Transaction, connection: Any) -> bool:
    work, driver = transaction._work, transaction._driver(connection)
    if driver.dialect.name not in DIALECTS or not transaction._is_open(connection):
        return False
    if driver.dialect is SQLITE:  # a transaction that has written keeps all other writers out
        return bool(connection.in_transaction) and not work.has_written
    if work.keeps_snapshot is None and driver.is_usable():
        work.keeps_snapshot = keeps_snapshot(driver)
    return bool(work.keeps_snapshot)


def restart(transaction: Transaction, connection: Any) -> bool:
    """Returns whether the connection has no transaction now.

    The library does not notice, as the driver begins another with the next statement. The versions
    that the transaction has read still count.
    """
    work, driver = transaction._work, transaction._driver(connection)
    if driver.dialect.name not in DIALECTS:
        return False
    if not transaction._is_open(connection):
        return True
    if not (work.is_open and work.is_plain and driver.is_usable()):
        return False
    if work.has_changed_sqlite(driver):
        return False
    if driver.dialect is POSTGRESQL and status_on_postgresql(driver).has_written:
        return False
    # Not a rollback: MySQL can't tell of a write that userlock did not see, which must not be lost.
    transaction._owed_begin = work.began_with
    driver.commit()
    transaction._work = Work()
    return True
