"""Many callers on one connection.

The caller at the head of the line makes a round trip for everybody in it, and those who arrive
meanwhile share the next one. Alone, a caller pays for no thread switch. If the head is
interrupted, the next in line resends what is unanswered, on a new connection.
"""

import sys
import weakref
from collections.abc import Callable, Sequence

from ..._runtime import native
from ..._runtime.bell import Bell, GreenletBell, ThreadBell
from ..._runtime.blocking import reentered
from .calls import Call
from .link import Link


class _Caller:
    __slots__ = ("bell", "calls", "was_served")

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.bell: Bell | None = None  # None for one that found the line empty
        self.was_served = False

    def leave_if_served(self) -> bool:
        for call in self.calls:
            if not call.done:
                return False
        self.was_served = True
        if self.bell is not None:
            self.bell.ring()
        return True


class Line:
    def __init__(self, link: Link, *, of_greenlets: bool) -> None:
        self._link = link
        self._new_bell = GreenletBell if of_greenlets else ThreadBell
        self._whoami = sys.modules["greenlet"].getcurrent if of_greenlets else native.thread_id
        self._mutex = native.new_lock()
        self._inside: set[object] = set()
        self._callers: list[_Caller] = []
        self._closed = False

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        me, inside, caller = self._whoami(), self._inside, _Caller(calls)
        if me in inside:
            raise reentered()
        try:
            inside.add(me)
            with self._mutex:
                if self._callers:
                    caller.bell = self._new_bell()
                self._callers.append(caller)
            batch = calls if caller.bell is None else self._wait_to_lead(caller, caller.bell)
            if batch is not None:
                self._link.exchange(batch)
                self._step_out(caller)
            inside.discard(me)
        except BaseException:
            # Not `finally`: the interruption may have hit the first _step_out itself.
            self._step_out(caller)
            inside.discard(me)
            raise

    def close(self) -> None:
        """Disconnect now, or as soon as the line is empty, and after every later use."""
        with self._mutex:
            self._closed = True
            if not self._callers:
                self._link.close()

    def collect(self) -> None:
        with self._mutex:
            if not self._callers:
                self._link.collect()

    def _wait_to_lead(self, caller: _Caller, bell: Bell) -> list[Call] | None:
        """Returns everybody's open calls, or None if a head has served this caller."""
        while True:
            # No timeout: the head's socket has one, and a stalled hub can't make that expire.
            bell.wait()
            if caller.was_served:
                return None
            with self._mutex:
                if self._callers and self._callers[0] is caller:
                    return [call for each in self._callers for call in each.calls if not call.done]

    def _step_out(self, caller: _Caller) -> None:
        """Safe to repeat. A head also takes those out that it has served."""
        with self._mutex:
            callers = self._callers
            if len(callers) == 1 and callers[0] is caller:
                self._callers = []
            else:
                is_head = bool(callers) and callers[0] is caller
                others = [each for each in callers if each is not caller]
                self._callers = [
                    each for each in others if not (is_head and each.leave_if_served())
                ]
                if self._callers and (bell := self._callers[0].bell):
                    bell.ring()
            if self._closed and not self._callers:
                self._link.close()


class Lines:
    """One line for all threads; under gevent's patch one for each hub, as its sockets demand."""

    def __init__(self, new_link: Callable[[], Link]) -> None:
        self._new_link = new_link
        self._of_threads = Line(new_link(), of_greenlets=False)
        self._of_hub = native.new_thread_local()  # a line ends with its thread
        self._all = [weakref.ref(self._of_threads)]
        self._mutex = native.new_reentrant_lock()
        self._closed = False

    def for_caller(self) -> Line:
        if not native.is_patched():
            return self._of_threads
        return self._of_hub.__dict__.get("line") or self._new_line_of_hub()

    def close(self) -> None:
        self._closed = True
        for reference in self._all:
            if line := reference():
                line.close()

    def _new_line_of_hub(self) -> Line:
        line = Line(self._new_link(), of_greenlets=True)
        with self._mutex:
            self._all = [*(each for each in self._all if each()), weakref.ref(line)]
        if self._closed:
            line.close()
        self._of_hub.line = line
        return line
