"""One connection: redis-py opens it and logs in, and the server says which process it is."""

import os
import re
import sys
import weakref
from contextlib import suppress
from os import getpid
from typing import Any

from redis import exceptions

from ...._errors import LockUsageError
from ...._runtime import native
from ...._runtime.clock import now
from ...._runtime.process import this_process
from .faults import TurnedAway, callers_own_error, detach, is_hang_up
from .server import Server


class Connection:
    """For one caller at a time."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.run_id = server.endpoint  # names the server's process, where INFO is allowed
        self.started_by: float | None = None  # that process is at least as old as this
        self.latency = 0.0  # of the greeting's round trip
        self.process = this_process()
        self._client: Any = None  # redis-py's connection
        self._is_open = False

    def connected(self) -> Any:
        """The open redis-py connection. Raises a `RedisError` if there is none to be had."""
        if not self._is_open:
            being_handled, started = sys.exception(), now()
            try:
                _being_opened.add(self)
                about = self._open()
            except (exceptions.RedisError, ValueError) as error:
                self.close()
                self.refuse_if_inherited()  # redis-py 6 reports the fork hook's close as ValueError
                detach(error, being_handled)
                timeout_passed = now() - started > self.server.timeout * 0.9
                if own := callers_own_error(error, timeout_passed=timeout_passed):
                    raise own from None
                raise
            finally:
                _being_opened.discard(self)
            run_id = re.search(rb"run_id:(\w+)", about)
            self.run_id = run_id[1].decode() if run_id else self.server.endpoint
            # Redis subtracts whole seconds, which can overstate its age by one.
            uptime = re.search(rb"uptime_in_seconds:(\d+)", about)
            self.started_by = now() - max(int(uptime[1]) - 1, 0) if uptime else None
            self._is_open = True
        return self._client

    def close(self) -> None:
        self._is_open, client, self._client = False, self._client, None
        if client is not None:
            socket = client._sock
            try:
                client.disconnect()
            except (ValueError, AttributeError):  # gevent's socket, whose thread has ended its hub
                socket._sock.close()

    def refuse_if_inherited(self) -> None:
        # Greenlets run on in a forked child, and would resend their parent's commands.
        if self.process.pid != getpid():
            raise LockUsageError("the process forked during this call, which stays the parent's")

    def _open(self) -> bytes:
        """Returns what the server says of itself, if it may.

        A server that is full or wants a password says so once and hangs up. Were the first command
        a caller's, the callers behind would not hear why, and would take that for an outage.
        """
        if not self.server.hangs_up_on_info:
            self._connect()
            with suppress(_HungUp):
                return self._ask("INFO", "server")
            # twemproxy hangs up on any command that it does not know. To tell it from a server
            # that is going down, see whether it answers PING, and then hangs up on INFO again.
            self._connect()
            self._ask("PING")
            with suppress(_HungUp):
                return self._ask("INFO", "server")
        self._connect()
        self._ask("PING")
        self.server.hangs_up_on_info = True
        return b""

    def _connect(self) -> None:
        self.close()
        self.refuse_if_inherited()
        self._client = self.server.new_connection()
        try:
            native.prepare_for_socket()
            self._client.connect()
        except OSError as error:
            raise exceptions.ConnectionError(str(error)) from error
        except exceptions.ConnectionError as error:
            _raise_if_turned_away(error)
            raise
        self.refuse_if_inherited()

    def _ask(self, *command: str) -> bytes:
        try:
            started = now()
            self._client.send_command(*command)
            reply: bytes = self._client.read_response()
            self.latency = now() - started
        except exceptions.ResponseError as error:
            if str(error).startswith(("DENIED", "BUSY")):  # else it is not allowed, or not there
                raise
            return b""
        except exceptions.ConnectionError as error:
            _raise_if_turned_away(error)
            if is_hang_up(error) and command[0] == "INFO":
                raise _HungUp from None
            raise
        return reply


class _HungUp(Exception):
    pass


def _raise_if_turned_away(error: exceptions.ConnectionError) -> None:
    if "while writing" in str(error):
        raise TurnedAway("it hung up; is it full, or does it want a certificate?") from error


_being_opened: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_inherited() -> None:
    """Keep a greenlet that was logging in at the fork from taking its parent's reply."""
    for connection in list(_being_opened):
        with suppress(Exception):  # a thread that the fork ended may have been closing it
            connection.close()


os.register_at_fork(after_in_child=_close_inherited)
