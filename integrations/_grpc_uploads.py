"""The messages of a gRPC call that has a key, which a repeat of the call must match."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from userlock import LockUsageError

_MOST_IN_MEMORY = 1 << 20
_TIME_TO_LEARN_OF_A_CUT = 0.02


def bytes_of(message: Any) -> bytes:
    if isinstance(message, bytes):
        return message
    if not hasattr(message, "SerializeToString"):
        raise LockUsageError("this method's requests are not protobuf, so give Once a payload=")
    serialized: bytes = message.SerializeToString(deterministic=True)
    return serialized


class Upload:
    """An iterator over a stream of requests, which keeps a digest of those that were read."""

    def __init__(self, messages: Iterable[Any]) -> None:
        self._messages = iter(messages)
        self._read_ahead: Iterator[Any] = iter(())
        self._digest = hashlib.sha256()
        self._count = 0
        self._has_ended = False
        self._is_compared = False  # a Once that has a payload= never asks for the digest

    def describe(self) -> str:
        self._is_compared = True
        return f"{self._count} {'all' if self._has_ended else 'first'} {self._digest.hexdigest()}"

    def matches(self, described: str) -> bool:
        self._is_compared = True
        count, extent = described.split()[:2]
        # `recover` may need the messages afterwards, and an upload may not fit into memory.
        spool, kind = SpooledTemporaryFile(_MOST_IN_MEMORY), bytes  # noqa: SIM115
        with suppress(StopIteration):
            for _ in range(int(count) + (extent == "all")):
                message = self._receive()
                serialized, kind = bytes_of(message), type(message)
                spool.write(len(serialized).to_bytes(8) + serialized)
        self._read_ahead = _messages_in(spool, kind)
        next(self._read_ahead)  # so that the file is closed even if nobody reads it
        return self.describe() == described

    def __iter__(self) -> "Upload":
        return self

    def __next__(self) -> Any:
        for message in self._read_ahead:
            return message
        return self._receive()

    def _receive(self) -> Any:
        try:
            message = next(self._messages)
        except StopIteration:
            # grpcio may end a stream that was cut as if it were whole, and learn of the cut a
            # moment later. Another read then raises, so that the method does not commit the part.
            if not self._has_ended:
                time.sleep(_TIME_TO_LEARN_OF_A_CUT)
                next(self._messages, None)
            self._has_ended = True
            raise
        if self._is_compared:
            self._digest.update(hashlib.sha256(bytes_of(message)).digest())
            self._count += 1
        return message


def _messages_in(spool: Any, kind: Any) -> Iterator[Any]:
    with spool:
        yield None
        spool.seek(0)
        while header := spool.read(8):
            serialized = spool.read(int.from_bytes(header))
            yield serialized if issubclass(kind, bytes) else kind.FromString(serialized)
