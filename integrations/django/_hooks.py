"""Has userlock follow the transactions on Django's connections, for checked commits."""

from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from itertools import islice
from typing import Any

from django.conf import settings
from django.db import transaction

from userlock.adapter import Transaction

_ATTRIBUTE = "userlock_hooks"
_WRITES = ("INSERT INTO", "UPDATE", "DELETE FROM")


def install(connection: Any, **_: object) -> None:
    """Called whenever `connection` connects."""
    if _ATTRIBUTE in vars(connection):
        vars(connection)[_ATTRIBUTE].start_afresh()
    else:
        vars(connection)[_ATTRIBUTE] = _Hooks(connection)


def new_transaction(connection: Any) -> Transaction:
    paramstyle = getattr(getattr(connection, "Database", None), "paramstyle", "")
    return Transaction(connection.alias, connection.vendor, paramstyle)


class _Hooks:
    """Django has no signal for a transaction's start or end, so this wraps three methods."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._commit, self._rollback = connection._commit, connection._rollback
        self._set_autocommit = connection.set_autocommit
        self.start_afresh()
        vars(connection).update(
            _commit=self.commit, _rollback=self.rollback, set_autocommit=self.set_autocommit
        )
        # In front, since execute_wrapper() removes its own from the end.
        connection.execute_wrappers.insert(0, self.execute)

    def start_afresh(self) -> None:
        self.transaction = new_transaction(self._connection)

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        if self._connection.autocommit and not autocommit:
            self.start_afresh()  # an atomic block begins
        self._set_autocommit(autocommit, *args, **kwargs)

    def commit(self) -> None:
        connection = self._connection
        try:
            with connection.wrap_database_errors:
                self.transaction.before_commit(connection.connection)
        except BaseException:
            connection.run_on_commit = []  # atomic() would drop them for a DatabaseError only
            raise
        self._commit()
        self.start_afresh()

    def rollback(self) -> None:
        self._rollback()
        self.start_afresh()

    def execute(self, run: Callable[..., Any], sql: Any, *call: Any) -> Any:
        connection, text = self._connection, str(sql)
        if connection.needs_rollback:
            return run(sql, *call)  # which Django refuses with an error of its own
        if text.startswith(_WRITES) and text.startswith(self._session_writes):
            text = "SELECT"
        with connection.wrap_database_errors:
            needs_transaction = self.transaction.before_statement(connection.connection, text)
        if not needs_transaction:
            return run(sql, *call)
        with transaction.atomic(connection.alias):
            result = self.execute(run, sql, *call)
            cursor = call[-1]["cursor"]
            if connection.vendor == "sqlite" and cursor.description:
                result = cursor.cursor = _FetchedCursor(cursor.cursor)
            return result

    @cached_property
    def _session_writes(self) -> tuple[str, ...]:
        """A session is saved after the view. Checked, that would refuse two shared views."""
        store = import_module(settings.SESSION_ENGINE).SessionStore
        try:
            table = self._connection.ops.quote_name(store.get_model_class()._meta.db_table)
        except (AttributeError, RuntimeError):  # they are kept elsewhere, or are not installed
            return ()
        return tuple(f"{verb} {table} " for verb in _WRITES)


class _FetchedCursor:
    """SQLite won't commit an INSERT … RETURNING until its rows are fetched, so this keeps them."""

    def __init__(self, cursor: Any) -> None:
        self._cursor: Any = cursor._cursor if isinstance(cursor, _FetchedCursor) else cursor
        self._rows: Iterator[Any] = iter(cursor.fetchall())

    def execute(self, *arguments: object) -> Any:
        self._rows = self._cursor.execute(*arguments)
        return self

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int = 1) -> list[Any]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)
