"""Has userlock follow the transactions on Django's connections, for checked commits."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any

from django.conf import settings
from django.db import transaction

from userlock.adapter import Transaction

from ._fetched_cursor import FetchedCursor

_ATTRIBUTE = "userlock_hooks"
_WRITES = ("INSERT INTO", "UPDATE", "DELETE FROM")


def install(connection: Any, **_: object) -> None:
    """Called whenever `connection` connects."""
    if _ATTRIBUTE not in vars(connection):
        vars(connection)[_ATTRIBUTE] = _Hooks(connection)
    vars(connection)[_ATTRIBUTE].note_connected()


def transaction_on(connection: Any) -> Transaction:
    hooks: _Hooks = vars(connection)[_ATTRIBUTE]
    return new_transaction(connection) if connection.autocommit else hooks.transaction


def new_transaction(connection: Any) -> Transaction:
    paramstyle = getattr(getattr(connection, "Database", None), "paramstyle", "")
    return Transaction(connection.alias, connection.vendor, paramstyle)


class _Hooks:
    """Django has no signal for a transaction's start or end, so this wraps three methods."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._commit, self._rollback = connection._commit, connection._rollback
        self._set_autocommit = connection.set_autocommit
        self._raw: Any = None  # the driver's connection
        vars(connection).update(
            _commit=self.commit, _rollback=self.rollback, set_autocommit=self.set_autocommit
        )
        # In front, since execute_wrapper() removes its own from the end.
        connection.execute_wrappers.insert(0, self.execute)

    def note_connected(self) -> None:
        self._raw = self._connection.connection
        self.start_afresh()

    def start_afresh(self) -> None:
        """The next transaction begins when it is first asked for."""
        vars(self).pop("transaction", None)

    @cached_property
    def transaction(self) -> Transaction:
        return new_transaction(self._connection)

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        connection = self._connection
        try:
            if connection.autocommit and not autocommit:  # an atomic block begins
                self.transaction = new_transaction(connection)
            elif autocommit and "transaction" in vars(self) and self._can_commit():
                self._check()  # MySQL and SQLite now commit what is pending
        finally:
            self._set_autocommit(autocommit, *args, **kwargs)

    def commit(self) -> None:
        self._check()
        self._commit()
        self.start_afresh()

    def rollback(self) -> None:
        self._rollback()
        self.start_afresh()

    def execute(self, run: Callable[..., Any], sql: Any, *call: Any) -> Any:
        connection = self._connection
        if connection.needs_rollback:
            return run(sql, *call)  # which Django refuses with an error of its own
        text = _text_of(sql, connection.connection)
        if text.startswith(_WRITES) and text.startswith(self._session_writes):
            text = "SELECT"
        with connection.wrap_database_errors:
            needs_transaction = self.transaction.before_statement(connection.connection, text)
        if not needs_transaction:
            return run(sql, *call)
        with transaction.atomic(connection.alias):
            result = self.execute(run, sql, *call)
            cursor = call[-1]["cursor"]
            if connection.vendor != "postgresql" and cursor.description:
                fetched = FetchedCursor(cursor)
                return fetched if connection.vendor == "sqlite" else result
            return result

    def _can_commit(self) -> bool:
        """Not while Django reconnects: the transaction ended with the old connection."""
        connection = self._connection
        is_same = self._raw is not None and connection.connection is self._raw
        return is_same and not connection.autocommit and not connection.in_atomic_block

    def _check(self) -> None:
        connection = self._connection
        try:
            with connection.wrap_database_errors:
                self.transaction.before_commit(connection.connection)
        except BaseException:
            connection.run_on_commit = []  # atomic() would drop them for a DatabaseError only
            self.start_afresh()
            raise

    @cached_property
    def _session_writes(self) -> tuple[str, ...]:
        """A session is saved after the view. Checked, that would refuse two shared views."""
        store = import_module(settings.SESSION_ENGINE).SessionStore
        try:
            table = self._connection.ops.quote_name(store.get_model_class()._meta.db_table)
        except (AttributeError, RuntimeError):  # they are kept elsewhere, or are not installed
            return ()
        return tuple(f"{verb} {table} " for verb in _WRITES)


def _text_of(sql: Any, raw: Any) -> str:
    if hasattr(sql, "as_string"):  # psycopg's composed statements
        return str(sql.as_string(raw))
    return sql.decode(errors="replace") if isinstance(sql, bytes) else str(sql)
