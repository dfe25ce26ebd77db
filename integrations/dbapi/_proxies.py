"""Stand-ins for a driver's connection and cursor, which catch every way to write or to commit."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

from .._hooks.cursors import SENDING_METHODS, fetched, next_row, statement_of, unfetched
from ._followed import Followed

_COMMITS = ("commit", "tpc_commit")
_ROLLBACKS = ("rollback", "tpc_rollback", "reset", "reset_session")
_BEGINS = ("begin", "start_transaction")
_QUERIES = ("query", "cmd_query", "run")  # which send a statement without a cursor
_UNSEEN = ("blobopen", "lobject", "pgconn", "prepare", "cmd_query_iter")
_SETTINGS = ("autocommit", "isolation_level")


class Connection:
    _followed: Followed

    def __init__(self, followed: Followed) -> None:
        vars(self)["_followed"] = followed
        followed.use()

    def cursor(self, *args: Any, **kwargs: Any) -> "Cursor":
        return Cursor(self, self._followed.driver_connection().cursor(*args, **kwargs))

    def close(self) -> None:
        self._followed.close()

    def __getattr__(self, name: str) -> Any:
        followed = self._followed
        found = getattr(followed.raw, name)
        if name in _UNSEEN:
            followed.note_direct_use()
        if not callable(found) or isinstance(found, type):
            return found
        followed.driver_connection()
        return partial(self._call, name, found) if name not in _UNSEEN else found

    def __setattr__(self, name: str, value: Any) -> None:
        followed = self._followed
        send = partial(setattr, followed.driver_connection(), name, value)
        if name in _SETTINGS:
            is_on = value is None if name == "isolation_level" else value is True or value == 1
            followed.changing_autocommit(send, is_on=is_on)
        else:
            send()

    def __enter__(self) -> Self:
        """What the end of the block does depends on the driver."""
        followed, stack = self._followed, ExitStack()
        raw = followed.driver_connection()
        is_psycopg3, is_psycopg2 = hasattr(raw, "pgconn"), hasattr(raw, "set_session")
        if is_psycopg2 and raw.autocommit and not raw.info.transaction_status:
            raw.autocommit = False  # its block is a transaction even so, which userlock must know
            stack.callback(lambda: None if raw.closed else setattr(raw, "autocommit", True))
        if is_psycopg2 or followed.dialect == "sqlite":  # they commit
            stack.callback(followed.end)
            stack.enter_context(raw)
            stack.push(lambda kind, *_: None if kind else followed.before_commit())
        else:  # they close, and psycopg 3 commits first
            stack.callback(followed.close)
            stack.push(
                lambda kind, *_: None if kind or not is_psycopg3 or raw.closed else self.commit()
            )
        followed.blocks.append(stack)
        followed.commits_on_exit = is_psycopg3 or is_psycopg2 or followed.dialect == "sqlite"
        return self

    def __exit__(self, *error: Any) -> None:
        self._followed.blocks.pop().__exit__(*error)

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        followed, send = self._followed, partial(method, *args, **kwargs)
        if name in SENDING_METHODS:  # a shortcut that makes a cursor
            return getattr(self.cursor(), name)(*args, **kwargs)
        if name in _COMMITS or name in _ROLLBACKS:
            return followed.ending(send, commits=name in _COMMITS)
        if name in _BEGINS:
            result = followed.execute("BEGIN", send)
            followed.is_pinned = bool(args or kwargs)  # a restart would lose its options
            return result
        if name in _QUERIES:
            return followed.execute(statement_of(name, args, kwargs, followed.raw), send)
        if name == "autocommit":
            return followed.changing_autocommit(send, is_on=any([*args, *kwargs.values()]))
        if name == "transaction":
            return self._transaction(send)
        if name == "tpc_prepare":
            followed.before_commit()
        followed.is_pinned |= name == "tpc_begin"
        return send()

    @contextmanager
    def _transaction(self, begin: Callable[[], Any]) -> Iterator[Any]:
        """psycopg's block, which is a savepoint if a transaction is open already."""
        followed = self._followed
        is_outermost = not followed.raw.info.transaction_status and not followed.is_pinned
        was_pinned = followed.is_pinned
        with ExitStack() as stack:
            if is_outermost:
                stack.callback(followed.end)
            stack.callback(setattr, followed, "is_pinned", was_pinned)
            text = "BEGIN" if is_outermost else "SAVEPOINT s"
            block = followed.execute(text, lambda: stack.enter_context(begin()))
            followed.is_pinned = True
            yield block
            if is_outermost and not block.force_rollback:
                followed.before_commit()


class Cursor:
    connection: Connection
    _cursor: Any

    def __init__(self, connection: Connection, cursor: Any) -> None:
        vars(self).update(connection=connection, _cursor=cursor)
        kinds = [each.__name__ for each in type(cursor).__mro__]
        if getattr(cursor, "name", None) or "SSCursor" in kinds or "CursorUseResultMixIn" in kinds:
            connection._followed.streams.add(self)

    def close(self) -> None:
        self.connection._followed.streams.discard(self)
        self._cursor.close()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        if name in (*SENDING_METHODS, "copy_from", "copy_expert"):
            return partial(self._send, name)
        return getattr(self, f"_{name}") if name in ("copy", "stream") else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(unfetched(self._cursor), name, value)

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any] = iter(self._cursor)
        return rows

    __next__ = next_row

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        followed = self.connection._followed
        cursor = vars(self)["_cursor"] = unfetched(self._cursor)
        result = followed.execute(
            statement_of(name, args, kwargs, followed.raw),
            partial(getattr(cursor, name), *args, **kwargs),
            lambda: vars(self).update(_cursor=fetched(cursor, followed.dialect)),
            is_script=name == "executescript",
        )
        return self if result is cursor else result

    @contextmanager
    def _copy(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self._executing(args, kwargs), self._cursor.copy(*args, **kwargs) as copying:
            yield copying

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self._executing(args, kwargs):
            yield from self._cursor.stream(*args, **kwargs)

    def _executing(self, args: Any, kwargs: Any) -> Any:
        followed = self.connection._followed
        return followed.executing(statement_of("copy", args, kwargs, followed.raw))
