"""The calls that are in flight on one open connection. Replies come in the order of sending."""

from collections import deque
from collections.abc import Iterable
from math import ceil
from typing import Any

from redis import RedisError, exceptions

from ...._runtime.clock import now
from .call import Call
from .connection import Connection
from .faults import TooFewReplicas, is_from_proxy, needs_new_connection
from .greeting import GREET_AGAIN_AFTER, TRUSTED_FOR, UNGREETED, Greet, Primary, Question
from .stream import stream_of
from .wire import Script, command

# Further calls for a user wait here, where they are in no other user's way.
MOST_FOR_ONE_KEY = 16
MOST_WITH_REPEATED_KEYS = 256  # beyond so many in all, a user's second call waits too

_ASKING = command("ASKING")
_Promised = list[tuple[Call, Any]]  # calls with their replies, which count once replicas confirm


class Session:
    """No method blocks. It is for one caller at a time, and of no more use after a failure."""

    def __init__(self, connection: Connection, greet: Greet | None, *, of_greenlets: bool) -> None:
        self.stream = stream_of(connection.connected(), of_greenlets=of_greenlets)
        self.failure: RedisError | None = None
        self.is_in_use = False  # stays true if a caller is interrupted halfway
        self._server, self._run_id = connection.server, connection.run_id
        # One more for each ms of the round trip, so that a long network does not slow a user down.
        self._most_for_one_key = MOST_FOR_ONE_KEY + min(int(connection.latency * 1000), 100)
        self.commands: list[bytes] = []  # for the next write
        # What each coming reply answers: a call, an ASKING (None), a WAIT, or a greeting.
        self._awaited: deque[Call | _Promised | Question | None] = deque()
        self._silent_since = 0.0
        self._in_flight: dict[str, int] = {}  # by key
        self._held_back: dict[str, deque[Call]] = {}
        self._promised: _Promised = []  # for the next WAIT
        self._is_waiting_for_replicas = False
        self._loaders: dict[Script, Call] = {}  # the last call that carried each script's source
        self._greet = greet if connection.started_by is not None else None  # else INFO is hidden
        self.primary = Primary() if self._greet else UNGREETED
        self._is_greeting = False
        self._ungreeted: list[Call] = []  # which wait for the greeting
        self._needed_at = 0.0  # when the last of those came

    def add(self, calls: Iterable[Call]) -> None:
        """Have these go with the next write, or when their user has room."""
        in_flight = self._in_flight
        for call in calls:
            count = in_flight.get(call.key, 0)
            if count and self._is_crowded(call.key):
                held_back = self._held_back.setdefault(call.key, deque())
                (held_back.appendleft if call.is_urgent else held_back.append)(call)
            else:
                in_flight[call.key] = count + 1
                self._send(call)

    def add_unattended(self, call: Call) -> bool:
        """For a call that nobody waits for, and that needs no greeting. False if it must wait."""
        if self._in_flight.get(call.key, 0) >= self._most_for_one_key:
            return False
        if call.script not in self._loaders:  # a NOSCRIPT might be read too late
            self._load_with(call)
        self._in_flight[call.key] = self._in_flight.get(call.key, 0) + 1
        self._transmit(call)
        return True

    def write(self) -> None:
        commands, self.commands = self.commands, []
        self.stream.write(b"".join(commands))
        # Only after the write, or a pause of this process would count as the server's silence.
        self._silent_since = self._silent_since or now()

    def read(self) -> list[Call]:
        """Returns the calls that have ended. If one needs a new connection, `failure` says why."""
        moment, awaited = now(), self._awaited
        if (replies := self.stream.read()) is None:
            if self._silent_since and moment > self._silent_since + self._server.timeout:
                raise exceptions.TimeoutError(f"Timeout reading from {self._server.endpoint}")
            return []
        ended: list[Call] = []
        for reply in replies:
            # No script is answered with a string. A stray reply would shift all later replies.
            if not awaited or (type(reply) is bytes and isinstance(awaited[0], Call | list)):
                raise _unasked(reply)
            call = awaited.popleft()
            if isinstance(call, Question):
                self._go_on_greeting(call.then(reply))
                continue
            if not isinstance(call, Call):
                ended += self._confirm(call, reply, moment) if call else ()
                continue
            if isinstance(reply, RedisError) and not call.done:
                if self._should_repeat(call, reply):
                    continue
                call.fail(reply, self._server, moment)
                ended.append(call)
            elif self._server.replicas and call.needs_replicas(reply):
                self._promised.append((call, reply))
            else:
                call.unanswered -= 1
                call.reply, call.server, call.done = reply, self._server, True
                ended.append(call)
            self._make_room(call.key)
        self._silent_since = now() if awaited else 0.0
        if self._promised and not self._is_waiting_for_replicas:
            self._ask_for_replicas()
        return ended

    def _is_crowded(self, key: str) -> bool:
        return (
            key in self._held_back  # so that the requests of one process keep their order
            or self._in_flight[key] >= self._most_for_one_key
            or len(self._awaited) >= MOST_WITH_REPEATED_KEYS
        )

    def _send(self, call: Call) -> None:
        age = (moment := now()) - self.primary.seen_at
        if age > GREET_AGAIN_AFTER and self._greet and not self._is_greeting:
            self._ask(self._greet())
        if age > TRUSTED_FOR:
            self._ungreeted.append(call)
            self._needed_at = moment
        else:
            self._transmit(call)

    def _ask(self, question: Question) -> None:
        self._is_greeting = True
        self.commands.append(question.command)
        self._awaited.append(question)

    def _go_on_greeting(self, step: Question | Primary) -> None:
        if isinstance(step, Question):
            self.primary = Primary()  # it takes a second question only if something has changed
            self._ask(step)
            return
        self.primary, self._is_greeting = step, False
        calls, self._ungreeted = self._ungreeted, []
        # A greeting that went along with an earlier call may have lain unread since then.
        is_outdated = step.error is None and self._needed_at > step.seen_at + TRUSTED_FOR
        for call in calls:
            if call.done:  # its caller has gone
                self._make_room(call.key)
            elif is_outdated:
                self._send(call)
            else:
                self._transmit(call)

    def _transmit(self, call: Call) -> None:
        if call.unanswered:
            call.resent = call.run_id == self._run_id
        else:
            call.run_id = self._run_id
        call.unanswered += 1
        if call.asking:
            self.commands.append(_ASKING)
            self._awaited.append(None)
        call.primary = self.primary
        self.commands.append(call.command_for(self.primary))
        self._awaited.append(call)

    def _should_repeat(self, call: Call, error: RedisError) -> bool:
        """If so, the call has been sent again, or is left for the next session."""
        # A proxy may have passed the command on before it lost its own connection to that key's
        # server. It makes a new one for the next command, and other keys are unharmed.
        if not is_from_proxy(error):
            call.unanswered -= 1
        elif not call.met_proxy_error:
            call.met_proxy_error = True
            self._send(call)
            return True
        if needs_new_connection(error, self._server):
            self.failure = self.failure or error
            return True
        if lacks_script := isinstance(error, exceptions.NoScriptError):
            self._send_again(call)
        return lacks_script

    def _send_again(self, call: Call) -> None:
        """Only one call carries the source, and those behind it find the script loaded.

        A proxy may have taken that call to another server, so a second NOSCRIPT gets its own.
        """
        loader = self._loaders.get(call.script)
        if loader is None or loader.done or call.lacked_script:
            self._load_with(call)
        call.lacked_script = True
        self._send(call)

    def _load_with(self, call: Call) -> None:
        call.send_source()
        self._loaders[call.script] = call

    def _make_room(self, key: str) -> None:
        """A call for `key` has ended, so the next may go."""
        held_back, count = self._held_back.pop(key, None), self._in_flight.pop(key) - 1
        while held_back:
            if not (call := held_back.popleft()).done:  # else its caller has gone
                self._send(call)
                count += 1
                break
        if held_back:
            self._held_back[key] = held_back
        if count:
            self._in_flight[key] = count

    def _ask_for_replicas(self) -> None:
        """WAIT holds up the commands behind it, so only one is in flight.

        It covers this connection's writes alone. If that breaks, the calls write again.
        """
        patience = ceil(self._server.timeout * 1000 / 2)
        self.commands.append(command("WAIT", self._server.replicas, patience))
        self._awaited.append(self._promised)
        self._promised, self._is_waiting_for_replicas = [], True

    def _confirm(self, promised: _Promised, reply: Any, moment: float) -> list[Call]:
        self._is_waiting_for_replicas = False
        shortfall = _shortfall(reply, self._server.replicas)
        for call, promise in promised:
            if shortfall:  # it stays in doubt, as the grant stands and must be undone
                call.fail(shortfall, self._server, moment)
            else:
                call.unanswered -= 1
                call.reply, call.server, call.done = promise, self._server, True
        return [call for call, _ in promised]


def _shortfall(reply: Any, wanted: int) -> RedisError | None:
    if isinstance(reply, int):
        text = f"too few replicas confirmed the write: {reply} of {wanted}"
        return TooFewReplicas(text) if reply < wanted else None
    assert isinstance(reply, RedisError)
    was_demoted = str(reply).startswith(("UNBLOCKED", "WAIT cannot be used with replica"))
    return TooFewReplicas(str(reply)) if was_demoted else reply


def _unasked(reply: object) -> RedisError:
    """No reply on this connection can be trusted to be its own call's."""
    return exceptions.ConnectionError(f"the server sent what nobody had asked for: {reply!r:.80}")
