"""The lock around every method of a gRPC server, on threads or gevent."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from math import inf
from typing import Any

import grpc

from userlock import LockBusy, LockUsageError, Once, UserLike, UserLock, UserLockError
from userlock.adapter import Rule, Rules, Turn

from ._checks import check_arguments, check_once
from ._grpc_once import call_once, serializer_for
from ._http import Refusal

__all__ = ["UserLockInterceptor"]

log = logging.getLogger("userlock")

# By whether the requests and the responses are streamed.
_SHAPES = {
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


class UserLockInterceptor(grpc.ServerInterceptor):
    """Runs each method under its user's lock from `locks`, until the last response.

    List it last among the interceptors. A busy user gets RESOURCE_EXHAUSTED, and UNAVAILABLE means
    that Redis is down. A wrong argument raises `LockUsageError`.

    - `user(request, context)` gives the call's user, or None if it is anonymous and needs no lock.
      For a stream of requests, it gets the fields of the first.
    - `on_refusal(request, context, error)` may abort a refused call with a status of your own.
    - `once` makes a call that repeats the metadata `idempotency-key` get the first one's reply. It
      is True or a `Once`, and needs a lock that has a `database`.
    - `rules` maps globs over full names, such as "/shop.Shop/Buy", to `read_only` or
      `locking(...)`.
    """

    def __init__(
        self,
        locks: UserLock,
        *,
        user: Callable[[Any, grpc.ServicerContext], UserLike | None],
        on_refusal: Callable[[Any, grpc.ServicerContext, Refusal], object] | None = None,
        once: Once | bool = False,
        rules: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        check_arguments(locks, user, on_refusal=on_refusal)
        self._once = check_once(locks, once)
        self._rules = Rules(rules)
        self._locks = locks
        self._user = user
        self._on_refusal = on_refusal

    def intercept_service(
        self, continuation: Callable[..., Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        """Return the method's handler wrapped in the lock. gRPC calls this for each call."""
        # This runs on the server's one polling thread, so the lock is taken in the wrapper.
        handler = continuation(handler_call_details)
        if handler is None:
            return None
        shape = _SHAPES[bool(handler.request_streaming), bool(handler.response_streaming)]
        method = getattr(handler, shape)
        servicer = getattr(method, "__self__", None)
        name = handler_call_details.method
        rule = Rule(name, *self._rules.marked(name), type(servicer), method)

        @functools.wraps(method)
        def locked(request: Any, context: grpc.ServicerContext, *callback: object) -> Any:
            with _hiding_lock_errors(context), Turn(is_new_request=True) as turn:
                if handler.request_streaming:
                    request = _FirstMessage(request, context)
                self._take(turn, rule, request, context)
                if callback and turn.is_enforced:
                    raise LockUsageError("a non-blocking method would outlive its lock")
                messages = iter(request) if handler.request_streaming else request
                arguments = (messages, context, *callback)
                result = call_once(turn, self._once, name, handler, method, arguments)
                if handler.response_streaming and not callback:
                    return turn.cover(_stream(result, context))
                return result

        return getattr(grpc, f"{shape}_rpc_method_handler")(
            locked, handler.request_deserializer, serializer_for(handler)
        )

    def _take(self, turn: Turn, rule: Rule, request: Any, context: grpc.ServicerContext) -> None:
        _abort_if_client_has_gone(context)
        user = functools.partial(self._user, request, context)
        refuse, within = functools.partial(self._refuse, request, context), _time_left(context)
        turn.take(self._locks, rule, user, (request, context), within=within, on_refusal=refuse)
        _abort_if_client_has_gone(context)

    def _refuse(self, request: Any, context: grpc.ServicerContext, refusal: Refusal) -> None:
        _abort_if_client_has_gone(context)
        if self._on_refusal:
            self._on_refusal(request, context, refusal)
        is_busy = isinstance(refusal, LockBusy)
        code = grpc.StatusCode.RESOURCE_EXHAUSTED if is_busy else grpc.StatusCode.UNAVAILABLE
        context.abort(code, "This call did not run; try again.")


class _FirstMessage:
    """Stands for a stream's first message, and reads it only if asked for a field.

    Reading it unasked would hang a call in which the server speaks first.
    """

    def __init__(self, messages: Iterator[Any], context: grpc.ServicerContext) -> None:
        self.__messages = messages
        self.__context = context
        self.__read: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        self.__read = self.__read or list(islice(self.__messages, 1))
        if not self.__read:
            self.__context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The stream has no message.")
        return getattr(self.__read[0], name)

    def __iter__(self) -> Iterator[Any]:
        return _PutBack(self.__read, self.__messages) if self.__read else self.__messages


class _PutBack:
    """Unlike `chain`, it asks the stream again after its end, which is how a cut is noticed."""

    def __init__(self, read: list[Any], messages: Iterator[Any]) -> None:
        self._read = [*read]
        self._messages = messages

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._read.pop() if self._read else next(self._messages)


def _stream(responses: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
    with _hiding_lock_errors(context):
        yield from responses


@contextmanager
def _hiding_lock_errors(context: grpc.ServicerContext) -> Iterator[None]:
    """gRPC would send their text. None of them means "try again": half the work may be done."""
    try:
        yield
    except UserLockError:
        log.exception("a gRPC call failed")
        context.abort(grpc.StatusCode.INTERNAL, "Internal error.")


def _abort_if_client_has_gone(context: grpc.ServicerContext) -> None:
    if _time_left(context) <= 0:
        context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "This call did not run.")
    if not context.is_active():
        context.abort(grpc.StatusCode.CANCELLED, "This call did not run.")


def _time_left(context: grpc.ServicerContext) -> float:
    seconds: float | None = context.time_remaining()
    return inf if seconds is None else seconds
