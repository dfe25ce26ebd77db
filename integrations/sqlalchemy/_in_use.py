"""Which of the caller's connections serves for reading a receipt, or for keeping an answer."""

from sqlalchemy import Connection, Engine

from . import _hooks, _sessions


def connection_to(engine: Engine, *, to_write: bool) -> tuple[Connection | None, bool]:
    """An open one that serves, if there is one, and whether the caller will end its transaction."""
    sessions = _sessions.sessions_of_caller()
    for session in sessions if to_write else ():
        # Its flush is still to come, and the answer must commit or fail with that.
        for each in [*session.new, *session.dirty, *session.deleted][:1]:
            if session.get_bind(type(each)).dialect is engine.dialect:
                session.connection(bind_arguments={"mapper": type(each)})

    in_use = [each for each in _hooks.connections_of_caller() if each.dialect is engine.dialect]
    if not to_write:
        return (in_use[-1], True) if in_use else (None, False)
    # A session that reads after its commit begins a transaction, which nobody will commit.
    idle = {c for s in sessions if _sessions.can_be_ended(s) for c in _sessions.connections_of(s)}
    pending = {c for s in sessions if _sessions.has_changes(s) for c in _sessions.connections_of(s)}
    for connection in reversed(in_use):
        is_the_runs = _hooks.transactions[connection].has_work or connection in pending
        if is_the_runs and connection not in idle:
            return connection, True
    return next((each for each in in_use if each in idle), None), False
