"""An answer as the bytes of a receipt. Whatever can't be converted raises `ValueError`."""

import sys
from collections.abc import Callable
from typing import Any

from .._once import Codec
from .._values import answers

MAX_ANSWER = 2**20

_TEXT, _BYTES = b"t", b"b"  # an answer's first byte says which of the two its codec gave


def encode(result: object, codec: Codec | None) -> bytes:
    encoded = answers.encode(result) if codec is None else _call_codec(codec.dumps, result)
    if not isinstance(encoded, str | bytes | bytearray | memoryview):
        raise ValueError(f"the codec gave a {type(encoded).__name__}, and not text or bytes")
    answer = _TEXT + encoded.encode() if isinstance(encoded, str) else _BYTES + encoded
    if len(answer) > 1 + MAX_ANSWER:
        raise ValueError(f"it has {len(answer) - 1:,} bytes, and the limit is {MAX_ANSWER:,}")
    return answer


def decode(answer: bytes, codec: Codec | None) -> Any:
    kind, encoded = answer[:1], answer[1:]
    if codec is None:
        return answers.decode(encoded.decode())
    return _call_codec(codec.loads, encoded.decode() if kind == _TEXT else encoded)


def is_timeout(error: Exception) -> bool:
    """Whether it is likely the caller's own, and did not come from the user's function itself."""
    return isinstance(
        error, TimeoutError | getattr(sys.modules.get("gevent"), "Timeout", TimeoutError)
    )


def _call_codec(convert: Callable[[Any], Any], value: object) -> Any:
    try:
        return convert(value)
    except Exception as error:
        if is_timeout(error):
            raise
        raise ValueError(f"{type(error).__name__}: {error}") from error
