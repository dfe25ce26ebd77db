"""One run of a script, on its way to a server and back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from redis import RedisError

from .greeting import UNGREETED, Primary
from .server import Server
from .wire import Script, opening, pack


class Call:
    """Every script is safe to send twice."""

    script: ClassVar[Script]
    late_words = 0  # that `command_for` adds to the arguments
    is_urgent = False  # its user's hand-over waits for this call
    is_deferrable = False  # if it is not sent now, a background thread sends it later
    is_sent_again_soon = False  # by its background thread, if it fails

    key: str
    words: int  # in `arguments`: the number of keys, the keys, and the rest
    arguments: bytes
    start: bytes  # what goes before the arguments

    server: Server  # the server that gave the reply, or failed to
    primary = UNGREETED  # to which the last copy went
    reply: Any = None  # or the RedisError that took its place
    done = False
    unanswered = 0  # copies that were sent, and may have run or may yet
    run_id = ""  # of the server process that got the first unanswered copy
    resent = False  # the last copy went to that same process
    asking = False  # the call follows a cluster's ASK
    lacked_script = False  # the call has had a NOSCRIPT
    met_proxy_error = False
    caller: Any = None  # the multiplexer's record of who waits for the call
    failed_at = 0.0  # the same for all the calls of a round trip

    def fail(self, error: RedisError, server: Server, moment: float = 0.0) -> None:
        self.reply, self.server, self.failed_at, self.done = error, server, moment, True

    def command_for(self, primary: Primary) -> bytes:
        return self.start + self.arguments

    def send_source(self) -> None:
        self.start = opening(self.script, self.words, with_source=True)

    def needs_replicas(self, reply: object) -> bool:
        """Whether `reply` promises the lock, and so counts only once the replicas have it."""
        return False

    def has_one_key(self) -> bool:
        return self.arguments.startswith(pack(1))

    def narrow_to_one_key(self) -> bool:
        """Do without the helper keys from now on, if that is possible and new."""
        return False

    def _set(self, keys: Sequence[str], *arguments: str | int) -> None:
        self.key = keys[0]
        self.words = 1 + len(keys) + len(arguments) + self.late_words
        self.arguments = pack(len(keys), *keys, *arguments)
        self.start = opening(self.script, self.words)


class CountedCall(Call, ABC):
    """A call whose failures open a server's breaker."""

    is_newcomer: bool  # its request has nothing in the server yet, so an open breaker refuses it

    @abstractmethod
    def probe(self) -> Call:
        """A call that fails wherever this call would, and changes nothing."""
