"""Under autocommit, a write gets a transaction of its own, in which it is checked."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from .dialects import MYSQL, SQLITE, is_commit_inside_transaction
from .statements import Kind, Statement

if TYPE_CHECKING:
    from .connection import BaseConnection

T = TypeVar("T")


def send_alone(
    followed: "BaseConnection",
    statement: Statement,
    send: Callable[[], T],
    fetch: Callable[[], object],
) -> T:
    if statement.kind is not Kind.SCRIPT:
        try:
            begin_alone(followed)
            result = send()
            fetch()
            commit_alone(followed)
            return result
        except BaseException as error:
            followed.roll_back()
            if statement.kind is not Kind.PROCEDURE or not is_commit_inside_transaction(error):
                raise
        followed._before(statement, "")  # the rollback has made the transaction forget it
    followed._call(followed.transaction.before_autocommit)
    return send()


def begin_alone(followed: "BaseConnection") -> None:
    transaction = followed.transaction
    if not _is_in_pipeline(followed):
        followed._call(transaction._begin)
    # A procedure may commit. And SQLite's changes() must tell of the handler's own statement.
    comes_first = {MYSQL: Kind.PROCEDURE, SQLITE: Kind.WRITE}.get(transaction._dialect)
    if transaction._last.kind is comes_first:
        followed._call(transaction._check)


def commit_alone(followed: "BaseConnection") -> None:
    transaction = followed.transaction
    if transaction._needs_check():
        followed._call(transaction._check)
    if not _is_in_pipeline(followed):
        followed._call(lambda connection: transaction._driver(connection).commit())
    transaction._start_afresh()


def _is_in_pipeline(followed: "BaseConnection") -> bool:
    """There, all statements up to the next sync are one transaction, even in autocommit."""
    return followed.transaction._driver(followed.driver_connection()).is_in_pipeline()
