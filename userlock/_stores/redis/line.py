"""Many callers on one connection.

The caller at the head of the line makes a round trip for everybody in it, and those who arrive
meanwhile share the next one. Alone, a caller pays for no thread switch. If the head is
interrupted, the next in line resends what is unanswered, on a new connection.
"""

import weakref
from collections.abc import Sequence

from ..._runtime import native
from ..._runtime.bell import Bell, GreenletBell, ThreadBell
from ..._runtime.blocking import reentered
from .calls import Call
from .link import Link
from .server import Server


class _Caller:
    __slots__ = ("bell", "calls", "led")

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.bell: Bell | None = None
        self.led = False

    def is_served(self) -> bool:
        # No generator here: an interrupt that lands in an abandoned one's clean-up is swallowed.
        return False not in [call.done for call in self.calls]

    def wake(self) -> None:
        if self.bell is not None:
            self.bell.ring()


class Line:
    def __init__(self, server: Server, *, of_greenlets: bool) -> None:
        self._link = Link(server)
        self._new_bell = GreenletBell if of_greenlets else ThreadBell
        self._whoami = native.current_greenlet if of_greenlets else native.thread_id
        self._inside: set[object] = set()
        self._mutex = native.new_lock()
        self._callers: list[_Caller] = []
        self._closed = False

    def exchange(self, calls: Sequence[Call]) -> None:
        """Finish every call. Only an interruption raises."""
        me, caller = self._whoami(), _Caller(calls)
        if me in self._inside:
            raise reentered()
        try:
            self._inside.add(me)
            self._get_served(caller)
            self._step_out(caller)
            self._inside.discard(me)
        except BaseException:
            # Not `finally`: the interruption may have hit the first _step_out itself.
            self._step_out(caller)
            self._inside.discard(me)
            raise

    def close(self) -> None:
        """Disconnect now, or as soon as the line is empty, and after every later use."""
        with self._mutex:
            self._closed = True
            if not self._callers:
                self._link.close()

    def _get_served(self, caller: _Caller) -> None:
        with self._mutex:
            if self._callers:
                caller.bell = self._new_bell()
            self._callers.append(caller)
        while True:
            with self._mutex:
                if caller.is_served():
                    return
                if self._callers[0] is caller:
                    caller.led = True
                    batch = [call for each in self._callers for call in each.calls]
                    break
            # No timeout: the head's socket has one, and a stalled hub can't make that expire.
            assert caller.bell is not None
            caller.bell.wait()
        self._link.exchange(batch)

    def _step_out(self, caller: _Caller) -> None:
        if not caller.led and caller.is_served():
            return  # the head that served it takes it out of the line
        with self._mutex:
            is_head = bool(self._callers) and self._callers[0] is caller
            staying = []
            for each in self._callers:
                if is_head and each.is_served():
                    each.wake()
                elif each is not caller:
                    staying.append(each)
            self._callers = staying
            if staying:
                staying[0].wake()
            elif self._closed:
                self._link.close()


class Lines:
    """One line for all threads; under gevent's patch one for each hub, as its sockets demand."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._of_threads = Line(server, of_greenlets=False)
        self._of_hub = native.new_thread_local()  # a line ends with its thread
        self._all = [weakref.ref(self._of_threads)]
        self._mutex = native.new_reentrant_lock()
        self._closed = False

    def exchange(self, calls: Sequence[Call]) -> None:
        line = self._line_of_hub() if native.is_patched() else self._of_threads
        line.exchange(calls)

    def close(self) -> None:
        self._closed = True
        for reference in self._all:
            if line := reference():
                line.close()

    def _line_of_hub(self) -> Line:
        line: Line | None = getattr(self._of_hub, "line", None)
        if line is None:
            line = Line(self._server, of_greenlets=True)
            with self._mutex:
                self._all = [*(each for each in self._all if each()), weakref.ref(line)]
            if self._closed:
                line.close()
            self._of_hub.line = line
        return line
