"""Follows the transactions on Django's connections.

Django has no signal for a transaction's start or end, so this wraps methods of each connection.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any
from weakref import WeakSet

from django import db
from django.conf import settings
from django.db.backends.signals import connection_created

from userlock.adapter import BaseConnection

from .cursors import fetched, next_row, statement_of, text_of, unfetched

_ATTRIBUTE = "userlock_hooks"
_WRITES = ("INSERT INTO", "UPDATE", "DELETE FROM")
_WRAPPED = ("connect", "set_autocommit", "_commit", "_rollback", "_close", "_prepare_cursor")
# What Django knows of the open atomic block, and forgets when it connects.
_ATOMIC_STATE = ("autocommit", "in_atomic_block", "savepoint_ids", "atomic_blocks", "run_on_commit")


class Followed(BaseConnection):
    def __init__(self, connection: Any) -> None:
        paramstyle = getattr(getattr(connection, "Database", None), "paramstyle", "")
        super().__init__(connection.alias, connection.vendor, paramstyle)
        self._connection = connection
        self._real = {name: getattr(connection, name) for name in _WRAPPED}
        self._is_connecting = self._is_given_back = False
        self._is_atomic = False  # atomic() has turned autocommit off, and will turn it on again
        self._has_ended = False  # and has committed or rolled back
        self.open_cursors: WeakSet[Any] = WeakSet()
        vars(connection).update({name: getattr(self, f"on_{name.strip('_')}") for name in _WRAPPED})
        # In front, since execute_wrapper() removes its own from the end.
        connection.execute_wrappers.insert(0, self.on_execute)

    def driver_connection(self) -> Any:
        self._connection.ensure_connection()
        return self._connection.connection

    def is_idle(self) -> bool:
        connection = self._connection
        return connection.closed_in_transaction or not (
            connection.connection or self._is_given_back
        )

    def is_explicit(self) -> bool:
        return not self._connection.autocommit or super().is_explicit()

    def is_under_test(self) -> bool:
        return True in [block._from_testcase for block in self._connection.atomic_blocks[:1]]

    def may_restart(self) -> bool:
        return not (self.open_cursors or self._connection.needs_rollback or self._is_given_back)

    def give_back(self) -> None:
        connection = self._connection
        is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
        # A backend that has a close() of its own remembers something about the open connection.
        is_djangos = type(connection).close.__module__.startswith("django.")
        if is_djangos and not is_in_memory and not connection.allow_thread_sharing:
            raw, self._is_given_back = connection.connection, True
            try:
                self._real["_close"]()
            finally:
                if connection.connection is raw:
                    connection.connection = None

    def after_wait(self) -> None:
        # Django closes a connection that it had to open for a mere look at the server's version,
        # which would end the atomic block. If this fails, the next statement tries again.
        if self._is_given_back and not self._connection.autocommit:
            with suppress(db.Error):
                self._connection.ensure_connection()

    def discard(self) -> None:
        with suppress(db.Error):
            self._connection.close()

    def translate(self, error: BaseException) -> BaseException:
        try:
            self._connection.wrap_database_errors.__exit__(type(error), error, error.__traceback__)
        except db.Error as translated:
            return translated
        return error

    @contextmanager
    def lend(self) -> Iterator[Any]:
        self._connection.close_if_health_check_failed()
        self._connection.ensure_connection()
        self._connection.validate_no_broken_transaction()
        with super().lend() as lent:
            yield lent

    def on_connect(self) -> None:
        connection = self._connection
        state = {name: getattr(connection, name) for name in _ATOMIC_STATE if self._is_given_back}
        try:
            self._is_connecting = True  # what sets the connection up is no part of a transaction
            self._real["connect"]()
            # On SQLite, atomic() leaves the driver in autocommit, and sends a BEGIN.
            if state and not (self._is_atomic and connection.vendor == "sqlite"):
                connection._set_autocommit(state["autocommit"])
        except BaseException:
            if state and connection.connection is not None:  # it may be in autocommit
                self.give_back()
            raise
        finally:
            self._is_connecting = False
            vars(connection).update(state)
        self._is_given_back = False
        if not state:
            self._is_atomic = False
            self.note_connected()

    def on_set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        connection = self._connection
        send = partial(self._real["set_autocommit"], autocommit, *args, **kwargs)
        if self._is_connecting or connection.in_atomic_block or autocommit == connection.autocommit:
            send()
        elif autocommit:
            self._end_transaction(send)
        else:
            connection.close_if_health_check_failed()
            connection.ensure_connection()
            self.begin()
            self._is_atomic, self._has_ended = any([*args, *kwargs.values()]), False
            send()

    def on_commit(self) -> None:
        if not self._is_connecting:
            try:
                self.before_commit()
            except BaseException:
                self._connection.run_on_commit = []  # atomic() drops them for a DatabaseError only
                if not self._is_atomic:
                    self.roll_back()
                    self.end()
                raise
        self._real["_commit"]()
        self._note_end()

    def on_rollback(self) -> None:
        self._real["_rollback"]()
        self._note_end()

    def on_close(self) -> None:
        try:
            self._real["_close"]()
        finally:
            self.end(is_connected=False)

    def on_prepare_cursor(self, cursor: Any) -> Any:
        wrapper = self._real["_prepare_cursor"](cursor)
        classes: Any = type(wrapper), type(cursor)
        wrapper.__class__ = _followed_cursor(*classes)
        self.open_cursors.add(wrapper)
        return wrapper

    def on_execute(self, run: Callable[..., Any], sql: Any, *call: Any) -> Any:
        text = text_of(sql, self._connection.connection)
        is_exempt = text.startswith(_WRITES) and text.startswith(self._session_writes)
        return self.send(call[-1]["cursor"], text, partial(run, sql, *call), is_exempt=is_exempt)

    def send(self, wrapper: Any, text: str, send: Callable[[], Any], **how: bool) -> Any:
        if self._is_connecting or self._connection.needs_rollback:
            return send()  # Django refuses the latter with an error of its own
        cursor = wrapper.cursor = unfetched(wrapper.cursor)

        def fetch() -> None:
            with self._connection.wrap_database_errors:
                wrapper.cursor = fetched(cursor, self._connection.vendor)

        result = self.execute(text, send, fetch, **how)
        return wrapper if result is cursor else result

    def _end_transaction(self, turn_autocommit_on: Callable[[], None]) -> None:
        """MySQL and SQLite commit what is pending when autocommit is turned on."""
        connection = self._connection
        has_callbacks = connection.run_commit_hooks_on_set_autocommit_on
        try:
            if not self._is_atomic:
                self.before_commit()
            elif (
                not self._has_ended
            ):  # an interrupt has cut atomic()'s own commit or rollback short
                connection.run_on_commit = []
                self.roll_back()
        except BaseException:
            self.roll_back()
            self._turn_on_and_end(turn_autocommit_on)
            raise
        self._turn_on_and_end(turn_autocommit_on)
        if has_callbacks:  # only now, as they may wait for a user who was kept until the commit
            connection.run_and_clear_commit_hooks()

    def _turn_on_and_end(self, turn_autocommit_on: Callable[[], None]) -> None:
        self._connection.run_commit_hooks_on_set_autocommit_on = False
        turn_autocommit_on()
        self._is_atomic = False
        self.end()

    def _note_end(self) -> None:
        # An atomic block ends once autocommit is on again, as a listener may write at the release.
        if self._is_atomic:
            self._has_ended = True
        elif not self._is_connecting:
            self.end()

    @cached_property
    def _session_writes(self) -> tuple[str, ...]:
        """A session is saved after the view. Checked, that would refuse two shared views."""
        try:
            store = import_module(settings.SESSION_ENGINE).SessionStore
            table = self._connection.ops.quote_name(store.get_model_class()._meta.db_table)
        except (AttributeError, ImportError, RuntimeError):  # they are elsewhere, or not installed
            return ()
        return tuple(f"{verb} {table} " for verb in _WRITES)


def follow(connection: Any, **_: object) -> Followed:
    if _ATTRIBUTE not in vars(connection):
        vars(connection)[_ATTRIBUTE] = Followed(connection)
    followed: Followed = vars(connection)[_ATTRIBUTE]
    return followed


@cache
def _followed_cursor(wrapper_class: Any, cursor_class: type) -> type:
    """Django's cursor passes these methods of the driver's straight on, past its own hooks."""

    def real(wrapper: Any, name: str) -> Any:
        method = getattr(wrapper_class, name, None)
        return (
            getattr(unfetched(wrapper.cursor), name) if method is None else partial(method, wrapper)
        )

    def sending(name: str) -> Callable[..., Any]:
        def send(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            text = statement_of(name, args, kwargs, wrapper.db.connection)
            call = partial(real(wrapper, name), *args, **kwargs)
            return follow(wrapper.db).send(wrapper, text, call, is_script=name == "executescript")

        return send

    @contextmanager
    def copy(wrapper: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        text = statement_of("copy", args, kwargs, wrapper.db.connection)
        with follow(wrapper.db).executing(text), real(wrapper, "copy")(*args, **kwargs) as copying:
            yield copying

    def stream(wrapper: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        text = statement_of("stream", args, kwargs, wrapper.db.connection)
        with follow(wrapper.db).executing(text):
            yield from real(wrapper, "stream")(*args, **kwargs)

    def close(wrapper: Any) -> None:
        (followed := follow(wrapper.db)).open_cursors.discard(wrapper)
        # If userlock has had to close the connection, this error would hide the cause of that.
        with suppress(*[wrapper.db.Database.Error] if followed.is_idle() else []):
            real(wrapper, "close")()

    methods = {n: sending(n) for n in ("callproc", "executescript", "copy_from", "copy_expert")}
    methods |= {"copy": copy, "stream": stream, "__next__": next_row}
    # On MySQL, Django has wrapped the driver's cursor once already, so its class shows no callproc.
    methods = {
        n: each for n, each in methods.items() if n == "callproc" or hasattr(cursor_class, n)
    }
    return type(wrapper_class.__name__, (wrapper_class,), {**methods, "close": close})


connection_created.connect(follow)
if "settings" in vars(db.connections):  # else none can be open, and the settings may be loading
    for each in db.connections.all(initialized_only=True):
        follow(each)
