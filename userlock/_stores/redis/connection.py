"""One connection, and one round trip on it for any number of script calls."""

import os
import re
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from math import ceil
from os import getpid
from typing import Any

from redis import exceptions

from ..._errors import LockUsageError
from ..._runtime import native
from ..._runtime.clock import now
from ..._runtime.process import this_process
from .calls import Call
from .faults import TooFewReplicas, TurnedAway, callers_own_error, detach
from .server import Server
from .wire import pack

_ASKING = b"*1\r\n" + pack("ASKING")
HUB_HAS_ENDED = (ValueError, AttributeError)
"""What closing a gevent socket raises once the thread that made it has destroyed its hub."""


class Connection:
    """For one caller at a time."""

    def __init__(self, server: Server, *, polls: bool = False) -> None:
        self._polls = polls
        self.server = server
        self.run_id = server.endpoint  # names the server's process, where INFO is allowed
        self.started_by: float | None = None  # that process is at least as old as this
        self._process = this_process()
        self._client: Any = None  # redis-py's connection
        self._in_step = True  # every reply to what was sent has been read
        _connections.add(self)

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        being_handled = sys.exception()
        for may_retry in (True, False):
            # After an interruption, the next reply could be the grant of somebody else's lock.
            if not self._in_step:
                self.close()
            started, self._in_step = now(), False
            try:
                while calls:
                    calls = self._round_trip(calls, being_handled)
                self._in_step = True
                return
            except exceptions.RedisError as error:
                failure = error
            except ValueError:  # how redis-py 6 reports a connection that the fork hook has closed
                self._refuse_if_inherited()
                raise
            self._drop_after(failure, being_handled, started)
            # A timeout is not retried: that would double the time until the policy is asked.
            is_worth_it = now() - started < self.server.timeout or calls[-1].unanswered
            calls = [call for call in calls if not call.done]
            if not (may_retry and is_worth_it and isinstance(failure, exceptions.ConnectionError)):
                break
        for call in calls:
            call.finish(failure, self.server)

    def connected(self) -> Any:
        """The open redis-py connection."""
        if self._client is None:
            self._refuse_if_inherited()
            self._client = self.server.new_connection(polls=self._polls)
            about = _open(self._client)
            run_id = re.search(rb"run_id:(\w+)", about)
            self.run_id = run_id[1].decode() if run_id else self.server.endpoint
            # Redis subtracts whole seconds, which can overstate its age by one.
            uptime = re.search(rb"uptime_in_seconds:(\d+)", about)
            self.started_by = now() - max(int(uptime[1]) - 1, 0) if uptime else None
        return self._client

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            socket = client._sock
            try:
                client.disconnect()
            except HUB_HAS_ENDED:
                socket._sock.close()

    def _drop_after(
        self, failure: exceptions.RedisError, being_handled: BaseException | None, started: float
    ) -> None:
        """Disconnect, and raise if the failure is none of Redis's."""
        self.close()
        self._refuse_if_inherited()
        detach(failure, being_handled)
        timeout_passed = now() - started > self.server.timeout * 0.9
        if own := callers_own_error(failure, timeout_passed=timeout_passed):
            raise own from None

    def _round_trip(self, calls: Sequence[Call], being_handled: BaseException | None) -> list[Call]:
        """Returns the calls that must be sent again, with their scripts."""
        client, server = self._client or self.connected(), self.server
        if self._process.pid != getpid():
            self._refuse_if_inherited()
        payload: list[bytes] = []
        for call in calls:
            if call.unanswered:
                call.resent = call.run_id == self.run_id
            else:
                call.run_id = self.run_id
            call.unanswered += 1
            payload += (_ASKING if call.asking else b"", call.start, call.arguments)
        client.send_packed_command((b"".join(payload),), False)

        again, promised, is_demoted = [], [], False
        for call in calls:
            if call.asking:
                read_reply(client, being_handled)
            try:
                reply = client.read_response()
            except exceptions.NoScriptError:
                call.send_source()
                again.append(call)
            except exceptions.ResponseError as error:
                detach(error, being_handled)
                call.finish(error, server)
                is_demoted = is_demoted or "read only" in str(error)
            else:
                if server.replicas and call.needs_replicas(reply):
                    promised.append((call, reply))
                    continue
                call.reply, call.server, call.done = reply, server, True
            call.unanswered -= 1
        if promised:
            # WAIT covers this connection's writes alone. If it breaks, the calls write again.
            shortfall = self._wait_for_replicas(client, being_handled)
            for call, reply in promised:
                call.finish(shortfall or reply, server)
                call.unanswered -= shortfall is None  # else the grant stands, and must be undone
        if is_demoted:
            self.close()  # the name may lead to the new primary by now
        return again

    def _wait_for_replicas(
        self, client: Any, being_handled: BaseException | None
    ) -> exceptions.RedisError | None:
        wanted = self.server.replicas
        client.send_command("WAIT", wanted, ceil(self.server.timeout * 1000 / 2))
        reply = read_reply(client, being_handled)
        if isinstance(reply, int):
            shortfall = f"too few replicas confirmed the write: {reply} of {wanted}"
            return TooFewReplicas(shortfall) if reply < wanted else None
        assert isinstance(reply, exceptions.RedisError)
        was_demoted = str(reply).startswith(("UNBLOCKED", "WAIT cannot be used with replica"))
        return TooFewReplicas(str(reply)) if was_demoted else reply

    def _refuse_if_inherited(self) -> None:
        # Greenlets run on in a forked child, and would resend their parent's commands.
        if self._process.pid != getpid():
            raise LockUsageError("the process forked during this call, which stays the parent's")


def read_reply(client: Any, being_handled: BaseException | None) -> Any:
    """The next reply, which may be an error."""
    try:
        return client.read_response()
    except exceptions.ResponseError as error:
        detach(error, being_handled)
        return error


def _open(client: Any) -> bytes:
    try:
        native.prepare_for_socket()
        client.connect()
        return _greet(client)
    except OSError as error:
        raise exceptions.ConnectionError(str(error)) from error
    except exceptions.ConnectionError as error:
        if "while writing" in str(error):
            raise TurnedAway("it hung up; is it full, or does it want a certificate?") from error
        raise


def _greet(client: Any) -> bytes:
    """What the server says of itself, if it may.

    One that is full or wants a password says so once and hangs up. In a batch, only the first
    call would hear why, and the others would take it for an outage.
    """
    client.send_command("INFO", "server")
    try:
        about: bytes = client.read_response()
    except exceptions.ResponseError as error:
        if str(error).startswith(("DENIED", "BUSY")):  # else INFO is not allowed, or not there
            raise
        return b""
    return about


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_inherited() -> None:
    """Keep a greenlet that was reading at the fork from taking its parent's reply."""
    for connection in list(_connections):
        with suppress(Exception):  # a thread that the fork ended may have been closing it
            connection.close()


os.register_at_fork(after_in_child=_close_inherited)
