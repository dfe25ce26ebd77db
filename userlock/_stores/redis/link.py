"""One connection, and one round trip on it for any number of script calls."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from redis import exceptions

from ..._errors import LockUsageError
from ..._runtime.process import process_id
from .faults import underlying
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
        failure = self._attempt(calls)
        # A timeout is not retried: that would double the time until the policy is asked.
        if isinstance(failure, exceptions.ConnectionError):
            failure = self._attempt(calls)
        for call in calls:
            if not call.done:
                call.finish(failure)

    def connected(self) -> Any:
        """The open redis-py connection."""
        if self._connection is None:
            self._connection = self._server.new_connection()
            self._connection.connect()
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
        started = monotonic()
        try:
            while pending := [call for call in calls if not call.done]:
                self._round_trip(pending)
        except exceptions.RedisError as error:
            self.close()
            self._refuse_if_inherited()
            below = underlying(error)
            too_soon = monotonic() - started < self._server.timeout * 0.9
            if too_soon and isinstance(below, TimeoutError) and below.errno is None:
                # The caller's own deadline, as in gevent.Timeout(1, TimeoutError), is no outage.
                raise below from None
            return error
        self._in_step = True
        return None

    def _round_trip(self, calls: list[Call]) -> None:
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
                call.finish(error)
                refused = refused or "read only" in str(error)
            call.unanswered -= 1
        if refused:
            self.close()  # the name may lead to the new primary by now

    def _refuse_if_inherited(self) -> None:
        # Greenlets run on in a forked child, and would resend their parent's commands.
        if self._process != process_id():
            raise LockUsageError("the process forked during this call, which stays the parent's")


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _close_inherited_links() -> None:
    """Keep a greenlet that was reading at the fork from taking its parent's reply."""
    for link in list(_links):
        with suppress(Exception):  # a thread that the fork ended may have been closing it
            link.close()


os.register_at_fork(after_in_child=_close_inherited_links)
