"""One connection, and one round trip on it for any number of script calls."""

import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from redis import exceptions

from ..._errors import LockUsageError
from ..._runtime import native
from ..._runtime.process import process_id
from .faults import TurnedAway, callers_own_error, detach
from .lua import Script
from .server import Server


class Call:
    """One run of a script. Every script is safe to send twice."""

    __slots__ = ("command", "done", "reply", "script", "unanswered")

    def __init__(self, script: Script, keys: Sequence[str], *arguments: str | int) -> None:
        self.script = script
        self.command = (b"EVALSHA", script.sha, len(keys), *keys, *arguments)
        self.reply: Any = None  # or the RedisError that took its place
        self.done = False
        self.unanswered = 0  # copies that were sent, and may have run or may yet

    def finish(self, reply: object) -> None:
        self.reply = reply
        self.done = True


class Link:
    """For one caller at a time."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._process = process_id()
        self._connection: Any = None
        self._in_step = True  # every reply to what was sent has been read
        _links.add(self)

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        started = monotonic()
        failure = self._attempt(calls)
        # Nothing slow is retried: that would double the time until the policy is asked.
        was_quick = monotonic() - started < self._server.timeout
        if isinstance(failure, exceptions.ConnectionError) and (was_quick or calls[-1].unanswered):
            failure = self._attempt(calls)
        for call in calls:
            if not call.done:
                call.finish(failure)

    def connected(self) -> Any:
        """The open redis-py connection."""
        if self._connection is None:
            self._connection = self._server.new_connection()
            _open(self._connection)
        return self._connection

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()

    def _attempt(self, calls: Sequence[Call]) -> exceptions.RedisError | None:
        self._refuse_if_inherited()
        # After an interruption, the next reply could be the grant of somebody else's lock.
        if not self._in_step:
            self.close()
        self._in_step = False
        started, being_handled = monotonic(), sys.exception()
        try:
            while pending := [call for call in calls if not call.done]:
                self._round_trip(pending, being_handled)
        except exceptions.RedisError as error:
            self.close()
            self._refuse_if_inherited()
            detach(error, being_handled)
            timeout_passed = monotonic() - started > self._server.timeout * 0.9
            if own := callers_own_error(error, timeout_passed=timeout_passed):
                raise own from None
            return error
        except ValueError:  # how redis-py 6 reports a connection that the fork hook has closed
            self._refuse_if_inherited()
            raise
        self._in_step = True
        return None

    def _round_trip(self, calls: list[Call], being_handled: BaseException | None) -> None:
        connection = self.connected()
        self._refuse_if_inherited()
        for call in calls:
            call.unanswered += 1
        connection.send_packed_command(connection.pack_commands([c.command for c in calls]))
        refused = False
        for call in calls:
            try:
                call.finish(connection.read_response())
            except exceptions.NoScriptError:
                call.command = (b"EVAL", call.script.source, *call.command[2:])
            except exceptions.ResponseError as error:
                detach(error, being_handled)
                call.finish(error)
                refused = refused or "read only" in str(error)
            call.unanswered -= 1
        if refused:
            self.close()  # the name may lead to the new primary by now

    def _refuse_if_inherited(self) -> None:
        # Greenlets run on in a forked child, and would resend their parent's commands.
        if self._process != process_id():
            raise LockUsageError("the process forked during this call, which stays the parent's")


def _open(connection: Any) -> None:
    try:
        native.prepare_for_socket()
        connection.connect()
        _ping(connection)
    except OSError as error:
        raise exceptions.ConnectionError(str(error)) from error
    except exceptions.ConnectionError as error:
        if "while writing" in str(error):
            raise TurnedAway("it hung up; is it full, or does it want a certificate?") from error
        raise


def _ping(connection: Any) -> None:
    """A server that is full or wants a password says so once and hangs up. In a batch, only the
    first call would hear why, and the others would take it for an outage.
    """
    connection.send_command("PING")
    try:
        connection.read_response()
    except exceptions.ResponseError as error:
        if str(error).startswith("DENIED"):  # protected mode; after any other error it stays on
            raise


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _close_inherited_links() -> None:
    """Keep a greenlet that was reading at the fork from taking its parent's reply."""
    for link in list(_links):
        with suppress(Exception):  # a thread that the fork ended may have been closing it
            link.close()


os.register_at_fork(after_in_child=_close_inherited_links)
