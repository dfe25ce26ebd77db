"""Which of the caller's connections serves for reading a receipt, or for keeping an answer."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from sqlalchemy import Connection, Engine

from userlock import LockUsageError
from userlock.adapter import Transaction

from . import _hooks, _sessions


def connections_to(engine: Engine) -> list[Connection]:
    return [each for each in _hooks.connections_of_caller() if each.dialect is engine.dialect]


@contextmanager
def using(engine: Engine, given: Connection | None) -> Iterator[tuple[Transaction, Any]]:
    with engine.connect() if given is None else nullcontext(given) as connection:
        transaction = _hooks.transactions.get(connection) or _hooks.new_transaction(connection)
        with _hooks.driver_of(connection) as raw:
            yield transaction, raw


def expect_flushes(engine: Engine) -> None:
    for session in _sessions.sessions_of_caller():
        changed = [*session.new, *session.dirty, *session.deleted] if session.is_active else []
        for kind in set(map(type, changed)):
            if session.get_bind(kind).dialect is engine.dialect:
                connection = session.connection(bind_arguments={"mapper": kind})
                with using(engine, connection) as (transaction, raw):
                    transaction.expect_write(raw)


def for_answer(engine: Engine, *, has_committed: bool) -> tuple[Connection | None, bool]:
    """An open connection that serves, if any, and whether it has the handler's transaction."""
    in_use = connections_to(engine)
    if writers := [each for each in in_use if _hooks.transactions[each].has_written]:
        if len(writers) > 1:
            raise LockUsageError("several transactions that have written are still open")
        return writers[0], True

    # A read after the handler's commit begins a transaction, and nobody will commit that one.
    if has_committed:
        return next((c for c in in_use if _hooks.transactions[c].has_only_read), None), False
    sessions = filter(_sessions.can_be_ended, _sessions.sessions_of_caller())
    idle = [c for session in sessions for c in _sessions.connections_of(session) if c in in_use]
    if explicit := [each for each in in_use if each not in idle]:
        return explicit[-1], True
    return next(iter(idle), None), False
