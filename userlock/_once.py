"""`Once`: how a handler's repeats are recognized, and what is kept for them."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, Protocol
from uuid import UUID

from ._errors import BadKey, LockUsageError
from ._options import Seconds, check_callable, check_flag, check_seconds

MAX_KEY_LENGTH = 255


class Codec(Protocol):
    """Turns an answer into text or bytes and back, as the `json` module does."""

    def dumps(self, value: Any, /) -> str | bytes:
        """Return the text or bytes to keep for `value`."""

    def loads(self, encoded: Any, /) -> Any:
        """Return the value for which `dumps` gave `encoded`."""


class Once:
    """Makes a repeated request get the first one's answer, without running the handler again.

    Give it as `once=` to a guard, a marker or an adapter whose `UserLock` has a `database`. A wrong
    argument raises `LockUsageError`.

    - `key` names a parameter of the handler, or is a function that is called with its arguments. It
      gives an int, a UUID, 1 to 255 characters, or None for an ordinary request. Without `key`,
      this sets the options of the `Idempotency-Key` header.
    - `payload` gives, in the same way, what a repeat must match. One that differs raises
      `KeyReused`. By default the arguments that are plain data are compared, and with False
      nothing is.
    - `codec` encodes the answer, and is anything with `dumps` and `loads`. The default keeps JSON's
      types, the standard library's values, dataclasses, pydantic models and protobuf messages.
    - `keep` is how long the key is remembered, in seconds or as a `timedelta`.
    - `recover` is called like the handler if the first request committed but left no answer, and
      its result is kept. Without it, such a repeat raises `AnswerLost`.
    - `required` refuses a request that has no key, with `LockUsageError` or over HTTP with a 400.
    - `retry_if(answer)` says that an answer is a failure, such as "try again". If nothing was
      committed, a repeat then runs the handler.
    - `claim_first` commits the receipt before the handler runs, for effects outside the database.
      After a crash or an error, a repeat then gets `AnswerLost`, or `recover`.
    """

    def __init__(
        self,
        key: Callable[..., object] | str | None = None,
        *,
        payload: Callable[..., object] | str | Literal[False] | None = None,
        codec: Codec | None = None,
        keep: Seconds = 86400,
        recover: Callable[..., Any] | None = None,
        required: bool = False,
        retry_if: Callable[[Any], object] | None = None,
        claim_first: bool = False,
    ) -> None:
        for name, source in (("once", key), ("payload", None if payload is False else payload)):
            if source is not None and not isinstance(source, str):
                check_callable(name, source)
        for name, function in (("recover", recover), ("retry_if", retry_if)):
            if function is not None:
                check_callable(name, function)
        if codec is not None and not all(
            callable(getattr(codec, name, None)) for name in ("dumps", "loads")
        ):
            raise LockUsageError(f"codec must have dumps and loads, as json has, not {codec!r}")
        self._key = key
        self._payload = payload
        self._codec = codec
        self._keep = check_seconds("keep", keep)
        self._recover = recover
        self._required = check_flag("required", required)
        self._retry_if = retry_if
        self._claim_first = check_flag("claim_first", claim_first)


def to_once(given: Once | Callable[..., object] | str | None) -> Once | None:
    return given if given is None or isinstance(given, Once) else Once(given)


def key_text(key: object) -> str:
    """The one spelling of a key, so that 7 equals "7" and a UUID equals its text."""
    is_number = isinstance(key, int) and not isinstance(key, bool) and key.bit_length() < 4096
    if not (is_number or isinstance(key, str | UUID)):
        raise BadKey(f"a key must be an int, a UUID or a str, not this {type(key).__name__}")
    text = str.__str__(key) if isinstance(key, str) else str(int(key) if is_number else key)  # type: ignore[call-overload]
    if not 0 < len(text) <= MAX_KEY_LENGTH:
        raise BadKey(f"a key must have 1 to {MAX_KEY_LENGTH} characters, not {len(text)}")
    return text


def digest_of(payload: object) -> str:
    """Equal in every process for equal payloads."""
    if not isinstance(payload, bytes):
        try:
            payload = json.dumps(payload, sort_keys=True, default=_plain).encode()
        except (TypeError, ValueError) as error:
            raise LockUsageError(f"payload= must give bytes or plain data: {error}") from None
        except RecursionError:  # a client may have sent it
            raise BadKey("this request has a key, and is nested too deeply to compare") from None
    return hashlib.sha256(payload).hexdigest()


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Set):
        return sorted(map(digest_of, value))
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, UUID | Decimal | date | time | timedelta):
        return str(value)
    raise TypeError(f"this {type(value).__name__} is neither")
