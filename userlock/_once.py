"""`Once`: how a handler's repeats are recognized, and what is kept for them."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Protocol
from uuid import UUID

from ._errors import BadKey, LockUsageError
from ._options import Seconds, check_callable, check_seconds

MAX_KEY_LENGTH = 255


class Codec(Protocol):
    """As the `json` module is."""

    def dumps(self, value: Any, /) -> str | bytes: ...

    def loads(self, encoded: Any, /) -> Any: ...


class Once:
    """Makes a repeated request get the first one's answer, without running the handler again.

    `key` and `payload` each name a parameter of the handler, or are called with its arguments. A
    key of None means an ordinary request, unless one is `required`. A repeat whose payload differs
    from the first request's raises `KeyReused`. Answers go through `codec`, and are kept for `keep`
    seconds. If the first request committed but left no answer, `recover` is called like the handler
    and its result is kept; without it, the repeat raises `AnswerLost`.

    Without `key`, it sets the options of the `Idempotency-Key` header.
    """

    __slots__ = ("_codec", "_keep", "_key", "_payload", "_recover", "_required")

    def __init__(
        self,
        key: Callable[..., object] | str | None = None,
        *,
        payload: Callable[..., object] | str | None = None,
        codec: Codec = json,
        keep: Seconds = 86400,
        recover: Callable[..., Any] | None = None,
        required: bool = False,
    ) -> None:
        for name, source in (("once", key), ("payload", payload)):
            if source is not None and not isinstance(source, str):
                check_callable(name, source)
        if recover is not None:
            check_callable("recover", recover)
        if not all(callable(getattr(codec, name, None)) for name in ("dumps", "loads")):
            raise LockUsageError(f"codec must have dumps and loads, as json has, not {codec!r}")
        if not isinstance(required, bool):
            raise LockUsageError(f"required must be True or False, not {required!r}")
        self._key = key
        self._payload = payload
        self._codec = codec
        self._keep = check_seconds("keep", keep)
        self._recover = recover
        self._required = required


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
