"""The databases that userlock knows, and what their errors mean."""

from collections.abc import Mapping
from typing import NamedTuple

from .._errors import LockUsageError


class Dialect(NamedTuple):
    name: str
    now: str  # the database's own clock, in whole seconds since 1970
    blob: str  # the type of a column of bytes


# EXTRACT would compute in NUMERIC, which is slower.
POSTGRESQL = Dialect("postgresql", "CAST(date_part('epoch', clock_timestamp()) AS BIGINT)", "BYTEA")
MYSQL = Dialect("mysql", "UNIX_TIMESTAMP()", "LONGBLOB")
SQLITE = Dialect("sqlite", "CAST(strftime('%s', 'now') AS INTEGER)", "BLOB")

DIALECTS = {"postgresql": POSTGRESQL, "mysql": MYSQL, "mariadb": MYSQL, "sqlite": SQLITE}


def dialect_named(name: str) -> Dialect:
    """Any other database's transactions can be followed, but userlock sends it no SQL."""
    return DIALECTS.get(name) or Dialect(name, "", "")


def refuse_if_unknown(dialect: Dialect) -> None:
    if dialect.name not in DIALECTS:
        raise LockUsageError(
            f"checked commits need PostgreSQL, MySQL or SQLite, not {dialect.name!r}"
        )


def is_database_error(error: BaseException) -> bool:
    """Each DB-API driver derives its errors from a class of this name, and so does Django.

    Any other exception that arrives in the middle of a statement is the caller's own, as from a
    timeout or a signal handler.
    """
    return "Error" in [kind.__name__ for kind in type(error).__mro__]


def is_missing_table(error: Exception) -> bool:
    return code_of(error) in ("42P01", 1146) or str(error).startswith("no such table: userlock_")


def is_serialization_failure(error: BaseException) -> bool:
    """The transaction clashes with one that committed after its snapshot."""
    return code_of(error) in ("40001", 1020)


def is_read_only(error: Exception) -> bool:
    """The transaction or the server is read-only, so the transaction has changed no table."""
    return code_of(error) in ("25006", 1792)


def is_commit_inside_transaction(error: BaseException) -> bool:
    """PostgreSQL lets a procedure commit only if it was called outside a transaction."""
    return "2D000" in (code_of(error), error.__cause__ and code_of(error.__cause__))


def code_of(error: BaseException) -> object:
    """MySQL's error number, or PostgreSQL's SQLSTATE."""
    first = error.args[0] if error.args else None
    if isinstance(first, int):
        return first
    if isinstance(first, Mapping):  # pg8000 gives the fields of the server's message
        return first.get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
