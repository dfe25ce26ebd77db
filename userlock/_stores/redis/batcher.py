"""Many callers on one connection.

The first caller in the list is the leader. It makes a round trip for everybody in the list, and
those who arrive meanwhile share the next one. Alone, a caller pays for no thread switch. If the
leader is interrupted, the next caller resends what is unanswered, on a new connection.

There is no mutex that an interrupt could leave locked: each change to the list is a single step.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from ..._runtime import native
from ..._runtime.blocking import Reentered
from ..._runtime.mutex import synchronized
from ..._runtime.parker import GreenletParker, Parker, ThreadParker
from .calls import Call
from .connection import Connection

C = TypeVar("C", bound=Connection)


class _Caller:
    __slots__ = ("calls", "parker", "was_served")

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.parker: Parker | None = None  # None unless it has to wait
        self.was_served = False


class Batcher(Generic[C]):
    def __init__(self, connection: C, *, of_greenlets: bool) -> None:
        self.connection = connection  # only the leader may use it
        self._new_parker = GreenletParker if of_greenlets else ThreadParker
        self._whoami = sys.modules["greenlet"].getcurrent if of_greenlets else native.thread_id
        self._inside: set[object] = set()
        self._callers: list[_Caller] = []
        self._closed = False

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        me, inside, caller = self._whoami(), self._inside, _Caller(calls)
        if me in inside:
            raise Reentered
        try:
            inside.add(me)
            self._callers.append(caller)
            # A leader may have come and gone since the append, and answered some of the calls.
            is_first = self._callers[:1] == [caller] and not calls[0].done
            batch = calls if is_first else self._wait_to_lead(caller)
            if batch is not None:
                self.connection.exchange(batch)
                self._leave(caller)
            inside.discard(me)
        except BaseException:
            # Not `finally`: the interruption may have hit the first _leave itself.
            self._leave(caller)
            inside.discard(me)
            raise
        finally:
            if self._closed:
                self.close()

    def if_idle(self, action: Callable[[], None]) -> None:
        """Run `action` as the leader, unless another caller is using the connection."""
        self._lead_if_idle(action)
        if self._closed:
            self.close()

    def close(self) -> None:
        """Disconnect now, or when the last caller leaves, and after every later use."""
        self._closed = True
        self._lead_if_idle(self.connection.close)

    def _lead_if_idle(self, action: Callable[[], None]) -> None:
        has_led = False
        # A caller that leaves just then sees this one in the list, and counts on it to close.
        while not has_led and not self._callers:
            caller = _Caller(())
            try:
                self._callers.append(caller)
                if has_led := self._callers[:1] == [caller]:
                    action()
                self._leave(caller)
            except BaseException:
                self._leave(caller)
                raise

    def _wait_to_lead(self, caller: _Caller) -> list[Call] | None:
        """Returns everybody's unfinished calls, or None if a leader has served this caller."""
        # Set before the checks: a leader that leaves after them will find it.
        parker = caller.parker = self._new_parker()
        while not caller.was_served:
            if (callers := self._callers.copy())[:1] == [caller]:
                return [call for each in callers for call in each.calls if not call.done]
            # No timeout: the leader's socket has one, and a stalled hub can't make that expire.
            parker.park()
        return None

    def _leave(self, caller: _Caller) -> None:
        """Safe to repeat. A leader first sends off those that it has served."""
        callers = self._callers
        leaving = [caller]
        if len(callers) > 1 and callers[:1] == leaving:
            served = [e for e in callers[1:] if False not in [call.done for call in e.calls]]
            for other in served:
                other.was_served = True
                if other.parker is not None:
                    other.parker.unpark()
            leaving = [*served, caller]  # the leader goes last, or a served caller would lead
        for each in leaving:
            try:  # noqa: SIM105  (suppress() would add 2% to a hold)
                callers.remove(each)
            except ValueError:
                pass
        for leader in callers[:1]:
            if leader.parker is not None:
                leader.parker.unpark()


class Batchers(Generic[C]):
    """One batcher for all the application's threads, with two exceptions.

    Under gevent's patch each thread has its own, since a socket belongs to the hub that made it.
    So has each of our background threads, so that a renewal never waits behind a request.
    """

    def __init__(self, new_connection: Callable[[], C]) -> None:
        self._new_connection = new_connection
        self._shared = Batcher(new_connection(), of_greenlets=False)
        self._of_thread = native.new_thread_local()  # a batcher in here ends with its thread
        self._all = [weakref.ref(self._shared)]
        self._mutex = native.new_reentrant_lock()
        self._closed = False

    def for_caller(self) -> Batcher[C]:
        on_end = native.this_thread.__dict__.get("on_end")
        if on_end is None and not ("gevent.monkey" in sys.modules and native.is_patched()):
            return self._shared
        batcher: Batcher[C] | None = self._of_thread.__dict__.get("batcher")
        if batcher is None:
            batcher = Batcher(self._new_connection(), of_greenlets=on_end is None)
            if on_end is not None:
                on_end.append(batcher.close)
            self._remember(batcher)
            if self._closed:
                batcher.close()
            self._of_thread.batcher = batcher
        return batcher

    def close(self) -> None:
        self._closed = True
        for reference in self._all:
            if batcher := reference():
                batcher.close()

    @synchronized
    def _remember(self, batcher: Batcher[C]) -> None:
        self._all = [*[each for each in self._all if each()], weakref.ref(batcher)]
