"""Once for a gRPC method: reading its key, and keeping its serialized reply."""

from collections.abc import Callable, Iterator
from typing import Any

import grpc

from userlock import AnswerLost, KeyReused, Once
from userlock.adapter import BadKey, Run, Transport, Turn

from ._grpc_uploads import Upload, bytes_of

_STATUSES = {
    BadKey: (grpc.StatusCode.INVALID_ARGUMENT, "This call needs one key of 1 to 255 characters."),
    KeyReused: (grpc.StatusCode.INVALID_ARGUMENT, "This key was used for a different call."),
    AnswerLost: (
        grpc.StatusCode.ALREADY_EXISTS,
        "A call with this key has taken effect, but its reply is not available.",
    ),
}


class _Serialized(bytes):
    """A kept reply, which goes out as it is."""


class _Codec:
    def __init__(self, handler: Any) -> None:
        self.dumps = handler.response_serializer or bytes
        self.loads = _Serialized


def serializer_for(handler: Any) -> Callable[[Any], bytes] | None:
    serialize = handler.response_serializer

    def unless_kept(reply: object) -> Any:
        return bytes(reply) if isinstance(reply, _Serialized) else serialize(reply)

    return serialize and unless_kept


def call_once(
    turn: Turn,
    once: Once | None,
    name: str,
    handler: Any,
    method: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> Any:
    request, context, *callback = arguments
    upload = Upload(request) if handler.request_streaming else None

    def key() -> object:
        keys = [value for each, value in context.invocation_metadata() if each == "idempotency-key"]
        if len(keys) > 1:
            raise BadKey("the metadata idempotency-key is repeated")
        return keys[0] if keys else None

    def payload() -> bytes:
        return b"" if upload else bytes_of(request)

    # Streamed replies are never replayed, and their client may wait for one before it sends more.
    compared = None if handler.response_streaming else upload
    try:
        run = turn.start_run(Transport(once, name, key, payload, _Codec(handler), upload=compared))
    except (BadKey, AnswerLost, KeyReused) as error:
        context.abort(*_STATUSES[type(error)])
        raise
    if run is None:
        return method(*arguments)
    if run.is_replay:
        context.set_trailing_metadata([("idempotent-replayed", "true")])
        return run.answer if handler.response_serializer else bytes(run.answer)
    reply = (run.recover or method)(upload or request, context, *callback)
    if handler.response_streaming:
        run.keep_nothing("it is a stream")
        return reply if callback else _ending_on_failure(reply, run, context)
    if _is_ok(context):
        run.keep(reply)
    return reply


def _ending_on_failure(replies: Iterator[Any], run: Run, context: Any) -> Iterator[Any]:
    """A stream that sets an error status has failed, although it ends without an exception."""
    yield from replies
    if not _is_ok(context):
        run.end()


def _is_ok(context: Any) -> bool:
    return context.code() in (None, grpc.StatusCode.OK)
