"""A request's idempotency key, and what a repeat of the request must match."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .._errors import BadKey, LockUsageError
from .._handlers.call import Call
from .._once import Codec, Once, digest_of, key_text
from .._values.arguments import digest_of_argument
from .identities import Identities, Identity
from .versions import row_id


class Upload(Protocol):
    """A request that arrives as a stream, and so can't be read ahead of its handler."""

    def describe(self) -> str:
        """Return a short text that stands for what the handler has read so far."""

    def matches(self, described: str) -> bool:
        """Read as much as an earlier request's handler did, and say whether it is the same."""


class Transport(NamedTuple):
    """What a protocol such as HTTP adds to a handler's own `Once`, for `Turn.start_run`."""

    once: Once | None
    """The adapter's `Once`, for a handler that has none of its own."""
    target: str
    """What the request is sent to, such as its method and path. A repeat must match it."""
    key: Callable[[], object]
    """Reads the key that the request carries, or gives None. All handlers share such keys."""
    payload: Callable[[], bytes]
    """Reads the rest of what a repeat must match, unless the `Once` has a `payload`."""
    codec: Codec | None
    """Turns the protocol's answer into bytes or text and back. None leaves that to the `Once`."""
    is_safe: bool = False
    """Whether the request changes nothing, as a GET, so that no key is ever required of it."""
    upload: Upload | None = None
    """For a stream of messages, an object with `describe()` and `matches(described)`."""


def scope_of(labels: Sequence[str]) -> list[str]:
    """Whose key it is: a handler's, or else the header's."""
    return ["label", *labels] if labels else ["header"]


class Key:
    """Its `payload` goes into a receipt's first row, and its `details` into the second."""

    def __init__(self, once: Once, text: str, call: Call, transport: Transport | None) -> None:
        self.once = once
        self.text = text
        self.call = call
        self._transport = transport
        self.is_own = once._key is not None  # the handler's, and not the header's
        self.scope = scope_of([call.rule._label, *call.rule._key_scope] if self.is_own else [])
        self.handler = inspect.unwrap(call.rule._parameters.handler)

    def read_request(self, identities: Identities) -> None:
        """Apart from `__init__`, as reading a request's body is not free."""
        source, transport = self.once._payload, self._transport
        self._identities = identities
        self.identity = identities.of(self.call) if self.is_own else Identity([], "")
        self.upload = transport.upload if transport and source is None else None
        self._arguments = self._digests() if transport is None and source is None else {}
        if source is None:
            self.payload = digest_of(transport.payload() if transport else None)
        else:
            self.payload = digest_of(None if source is False else self.call.read(source))
        if transport is not None:
            self.payload = digest_of([transport.target, self.payload])

    def ids(self, user_key: str) -> list[str]:
        """Its receipt's id, and the one to use if a handler with the same label has that."""
        usual = row_id(user_key, *self.scope, self.text)
        names = self.identity.names
        return [usual, row_id(usual, "handler", *names)] if names else [usual]

    def details(self) -> dict[str, Any]:
        details: dict[str, Any] = {}
        if self.identity.names:
            details |= {"handler": self.identity.names, "variant": self.identity.variant}
        if self._arguments:
            omitted = [name for name in self.call.omitted() if name in self._arguments]
            details |= {"arguments": self._arguments, "omitted": omitted}
        if self.upload is not None:
            details["upload"] = self.upload.describe()
        return details

    def forget_changed_arguments(self) -> bool:
        """A repeat may bring the very object that the handler has changed. True if any was."""
        before, after = self._arguments, self._digests() if self._arguments else {}
        self._arguments = {name: each for name, each in before.items() if after.get(name) == each}
        return self._arguments != before

    def is_of_another_handler(self, details: Mapping[str, Any]) -> bool:
        return self._identities.is_another(details.get("handler", ()), self.identity)

    def is_of_namesake(self, details: Mapping[str, Any]) -> bool:
        stored = Identity(details.get("handler", []), details.get("variant", ""))
        return self._identities.is_namesake(stored, self.identity)

    def difference_from(self, payload: str, details: Mapping[str, Any]) -> str | None:
        """How the request of a receipt differs from this one, if it does."""
        # Views from one factory have one name, and only their paths tell them apart.
        is_made = self._transport and "<locals>" in getattr(self.handler, "__qualname__", "")
        is_compared = self.once._payload is not False or not self.is_own or is_made
        if is_compared and payload != self.payload:
            return "a different request"
        both_omit = (
            {*self.call.omitted()} & {*details.get("omitted", ())} if self._arguments else ()
        )
        for name, digest in details.get("arguments", {}).items():
            if self._arguments.get(name, digest) != digest and name not in both_omit:
                return f"a request with a different {name!r}"
        if self.upload and "upload" in details and not self.upload.matches(details["upload"]):
            return "a different stream of messages"
        return None

    def _digests(self) -> dict[str, str]:
        digests = {name: digest_of_argument(each) for name, each in self.call.arguments().items()}
        return {name: each for name, each in digests.items() if each is not None}


def key_of(once: Once, call: Call, transport: Transport | None) -> Key | None:
    """None for an ordinary request."""
    label = call.rule._label
    if once._key is not None:
        given = call.read(once._key)
    elif transport is not None:
        given = transport.key()
    else:
        raise LockUsageError(f"the Once of {label!r} needs a key, as there is no header to read")
    if given is None and once._required and not (transport and transport.is_safe):
        raise BadKey("this request needs an idempotency key, and has none", label=label)
    return None if given is None else Key(once, key_text(given), call, transport)
