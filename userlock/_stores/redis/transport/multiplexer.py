"""Many callers on one connection, each of whom sends without waiting for the others' replies.

The first caller in the list is the leader. It alone connects, waits on the socket, and deals with
a failure. The others sleep until their calls are done, or until they are first. Alone, a caller
pays for no thread switch.

A connection that fails says nothing about the server, so a caller gives up only at its second
failure. The second is always of a connection that was opened after the caller came.
"""

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from itertools import chain
from os import getpid
from typing import Any

from redis import RedisError, TimeoutError

from ...._runtime import native
from ...._runtime.blocking import Reentered
from ...._runtime.clock import now
from ...._runtime.mutex import skipped_if_stuck, synchronized
from ...._runtime.parker import GreenletParker, Parker, ThreadParker
from .call import Call
from .connection import Connection
from .greeting import Greet
from .server import Server
from .session import Session

ATTEMPTS = 2
# The leader waits no longer at a time, as a fork or `read_arrived` can take its reply away.
LONGEST_WAIT_MS = 50
# The leader may be in a signal handler that waits for the other threads to end.
READ_FOR_ITSELF_AFTER = 0.25
WAIT_TO_WRITE_MS = 2  # while the system takes no more
MOST_FOR_ONE_WRITE = 32  # callers; Redis then works on these while the next prepare theirs


class _Interrupted(RedisError):
    """A caller was interrupted halfway, so the next reply could be matched with the wrong call."""


class _Caller:
    __slots__ = ("calls", "failures", "parker", "session", "unfinished")

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.unfinished = len(calls)  # once this is 0, its calls are its own again
        self.failures = 0
        self.session: Session | None = None  # the last session that was given its calls
        self.parker: Parker | None = None  # None unless the caller has to wait

    def dismiss(self) -> None:
        self.unfinished = 0
        if self.parker is not None:
            self.parker.unpark()


class Multiplexer:
    """`should_reconnect` hears of each failed connection, and may rule out a second attempt.

    The session is used under the mutex. All else changes in single steps, which no interrupt can
    split.
    """

    def __init__(
        self,
        server: Server,
        greet: Greet | None = None,
        *,
        of_greenlets: bool = False,
        should_reconnect: Callable[[], bool] = lambda: True,
    ) -> None:
        self.connection = Connection(server)
        self._process = self.connection.process
        self._greet, self._should_reconnect = greet, should_reconnect
        self._hub: Any = sys.modules["gevent"].get_hub() if of_greenlets else None
        self._new_parker = GreenletParker if of_greenlets else ThreadParker
        self._whoami = sys.modules["greenlet"].getcurrent if of_greenlets else native.thread_id
        self._mutex = native.new_reentrant_lock()
        self._session: Session | None = None
        self._inside: set[object] = set()
        self._callers: OrderedDict[_Caller, None] = OrderedDict()
        self._arrivals: deque[_Caller] = deque()  # whose calls the session has yet to get
        self._will_write = False  # somebody is about to write the arrivals' calls
        self._closed = False

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        me, inside, callers, caller = self._whoami(), self._inside, self._callers, _Caller(calls)
        if me in inside:
            raise Reentered
        try:
            inside.add(me)
            callers[caller] = None
            self._arrivals.append(caller)
            self._write_soon()
            if caller.unfinished:
                self._wait_until_served(caller)
            self._leave(caller)
            inside.discard(me)
        except BaseException:
            # Not `finally`: the interruption may have hit the first _leave itself.
            self._abandon(caller)
            inside.discard(me)
            raise
        finally:
            if self._closed:
                self.close()

    def post(self, call: Call, primary: str) -> bool:
        """Send a call now if a connection to that primary is open. Its reply is read later."""
        return self._as_outsider(lambda: self._post(call, primary))

    def read_arrived(self) -> None:
        """Neither blocks nor switches greenlets, so any thread may call this, under a mutex."""
        self._as_outsider(self._read)

    def disconnect(self) -> None:
        """Close the connection, unless a caller is using it."""
        has_led = False
        # A caller that leaves just then sees this caller in the list, and leaves the closing to it.
        while not has_led and not self._callers and self._process.pid == getpid():
            caller = _Caller(())
            try:
                self._callers[caller] = None
                if has_led := self._leader() is caller:
                    self._hang_up()
                self._leave(caller)
            except BaseException:
                self._leave(caller)
                raise

    def close(self) -> None:
        """Disconnect now, or when the last caller leaves, and after every later use."""
        self._closed = True
        self.disconnect()

    def _wait_until_served(self, caller: _Caller) -> None:
        """Apart from `exchange`, as on Python 3.13 an interrupt in a loop can skip its `except`."""
        while caller.unfinished:
            if self._leader() is caller:
                self._lead()
            elif caller.parker is None:
                # No parking yet, since the caller may have been served before it had a parker.
                caller.parker = self._new_parker()
            elif self._hub is not None:
                # No timeout: a stalled hub could make it expire, but not the session's own.
                caller.parker.park()
            else:
                caller.parker.park(READ_FOR_ITSELF_AFTER)
                if caller.unfinished and self._process.pid == getpid():
                    self._read()

    def _write_soon(self) -> None:
        """Callers that come at the same moment share a write, as each write wakes the server."""
        if self._hub is not None and len(self._callers) > 1:
            if len(self._arrivals) < MOST_FOR_ONE_WRITE:
                if not self._will_write:
                    self._will_write = True
                    self._hub.loop.run_callback(self._write)  # after the greenlets that are ready
                return
        elif self._will_write:
            return
        self._write()

    def _write(self) -> None:
        while self._process.pid == getpid():
            self._will_write = True
            has_worked = self._step(False)
            self._will_write = False
            # Whoever came before that last line has left its write to this caller.
            if not (has_worked and self._arrivals):
                return

    def _lead(self) -> None:
        self.connection.refuse_if_inherited()
        if (session := self._session) is None:
            self._connect()
        elif session.failure is None:
            session.stream.wait(WAIT_TO_WRITE_MS if session.stream.unwritten else LONGEST_WAIT_MS)
            self.connection.refuse_if_inherited()
            self._will_write = False  # in case an interrupt in the hub has left the flag set
            self._step(True)
        else:
            self._give_up_connection(session.failure)

    def _connect(self) -> None:
        self.connection.close()
        self._arrivals.clear()
        try:
            session = Session(self.connection, self._greet, of_greenlets=self._hub is not None)
        except RedisError as error:
            self._give_up_connection(error)
        else:
            self._arrivals.extendleft(reversed([*self._callers]))
            self._session = session
            self._write()

    @synchronized
    def _step(self, may_read: bool) -> bool:
        """Hand out the replies that have come, and send what is due. False without a session."""
        if (session := self._session) is None or session.failure is not None:
            return False
        if session.is_in_use:
            session.failure = _Interrupted()
            return False
        session.is_in_use = True
        try:
            if may_read:
                for call in session.read():
                    if (caller := call.caller) is not None:
                        call.caller = None
                        caller.unfinished -= 1
                        if not caller.unfinished and caller.parker is not None:
                            caller.parker.unpark()
            while self._arrivals and session.failure is None:
                caller = self._arrivals.popleft()
                if caller.unfinished and caller.session is not session:
                    self._admit(caller, session)
            if (session.commands or session.stream.unwritten) and session.failure is None:
                session.write()
        except RedisError as error:
            session.failure = error
        session.is_in_use = False
        return session.failure is None

    @synchronized
    def _post(self, call: Call, primary: str) -> bool:
        if (session := self._session) is None or session.is_in_use or session.failure:
            return False
        if session.primary.name != primary:
            return False
        session.is_in_use = True
        has_added = session.add_unattended(call)
        session.is_in_use = False
        return self._step(False) and has_added

    def _admit(self, caller: _Caller, session: Session) -> None:
        calls = caller.calls
        if caller.session is not None:  # an earlier session may have answered some
            calls = [call for call in calls if not call.done]
            if not calls:
                caller.dismiss()
        caller.session, caller.unfinished = session, len(calls)
        for call in calls:
            call.caller = caller
        session.add(calls)

    @skipped_if_stuck
    def _read(self) -> bool:
        return self._step(True)

    def _as_outsider(self, step: Callable[[], bool]) -> bool:
        me = self._whoami()
        if me in self._inside or self._process.pid != getpid():
            return False
        try:
            self._inside.add(me)
            return step()
        finally:
            self._inside.discard(me)

    def _give_up_connection(self, failure: RedisError) -> None:
        self._hang_up()
        if isinstance(failure, _Interrupted):
            return
        moment, may_retry = now(), self._should_reconnect()
        # Two timeouts on a replaced primary could use up the whole grace of its successor.
        may_be_replaced = self.connection.server.is_routed and isinstance(failure, TimeoutError)
        for caller in [*self._callers]:
            is_in_haste = may_be_replaced and True in [c.is_sent_again_soon for c in caller.calls]
            caller.failures += ATTEMPTS if is_in_haste else 1
            if caller.unfinished and (caller.failures >= ATTEMPTS or not may_retry):
                for call in caller.calls:
                    if not call.done:
                        call.fail(failure, self.connection.server, moment)
                caller.dismiss()

    def _hang_up(self) -> None:
        """For the leader, as nobody else can be waiting on the socket."""
        self._drop_session()
        self.connection.close()

    @synchronized
    def _drop_session(self) -> None:
        self._session = None

    def _leave(self, caller: _Caller) -> None:
        """Safe to repeat."""
        self._callers.pop(caller, None)
        if self._callers and (leader := self._leader()) and leader.parker is not None:
            leader.parker.unpark()

    def _leader(self) -> _Caller | None:
        # One expression of C calls, so no other thread can change the callers in the middle.
        return next(chain.from_iterable((self._callers,)), None)

    def _abandon(self, caller: _Caller) -> None:
        """No copy of its calls may be sent from now on, as nobody would undo what that did."""
        caller.unfinished = 0
        for call in caller.calls:
            call.done = True
        self._will_write = False
        self._leave(caller)
        if (session := self._session) is not None and session.stream.unwritten:
            self.disconnect()
