"""Once: whether a request with a key runs, is replayed or is refused, and what is kept of it."""

import inspect
from collections.abc import Callable, Generator, Sequence
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple

from .._errors import AnswerLost, BadKey, KeyReused, LockUsageError
from .._events import Event, EventKind
from .._handlers.call import Call
from .._leases.lease import Lease
from .._log import log
from .._once import Codec, Once, digest_of, key_text
from .._runtime.finalizers import watch_for_drop
from .database import BaseDatabase
from .receipts import Found, Receipt
from .versions import row_id

MAX_ANSWER = 2**20
NEEDS_DATABASE = "once= keeps its receipts in your SQL database, so give the UserLock a database="

_TEXT, _BYTES = b"t", b"b"  # an answer's first byte says which of the two its codec gave


class Transport(NamedTuple):
    """What a protocol such as HTTP adds to a handler's own `Once`, for `Turn.start_run`."""

    once: Once | None
    """The adapter's `Once`, for a handler that has none of its own."""
    target: str
    """What the request is sent to, such as its method and path. A repeat must always match it."""
    key: Callable[[], object]
    """Reads the key that the request carries, or gives None. All handlers share such keys."""
    payload: Callable[[], bytes]
    """Reads the rest of what a repeat must match, unless the `Once` has a `payload`."""
    codec: Codec
    """Turns the protocol's answer into bytes or text with `dumps`, and back with `loads`."""
    is_safe: bool = False
    """Whether the request changes nothing, as a GET, so that no key is ever required of it."""


class _Origin(NamedTuple):
    once: Once
    key: str
    scope: list[str]
    handler: object
    is_guard: bool


class Run:
    """One request that has a key and is under its lock, as `Turn.start_run` gives it.

    If `is_replay`, send `answer` and do not call the handler. Otherwise call `recover` if that is
    set, or else the handler, and give the result to `keep` before the lock is released.
    """

    def __init__(
        self,
        database: BaseDatabase,
        leases: Sequence[Lease],
        label: str,
        receipt: Receipt,
        codec: Codec,
        origin: "_Origin",
    ) -> None:
        assert leases[0]._versions is not None
        self._database = database
        self._leases = leases
        self._versions = leases[0]._versions  # of the first user, whose key it is
        self._label = label
        self._receipt = receipt
        self._codec = codec
        self._origin = origin
        self._is_stream = False
        self.is_replay = False
        """Whether an earlier request with this key has left its answer."""
        self.answer: Any = None
        """That answer, decoded, if `is_replay`."""
        self.recover: Callable[..., Any] | None = None
        """What to call in the handler's place, if an earlier request committed without an answer.
        """

    def keep(self, result: object, *, only_if_committed: bool = False) -> None:
        """Keep `result` as the answer for repeats. A failure to keep it is logged, not raised.

        `only_if_committed` is for a result that says "try again". It is then kept only if the
        handler has committed a write, so that otherwise a repeat runs.
        """
        try:
            self._database.expect_flushes(self._versions.location)
            checked = [lease._versions for lease in self._leases if lease._versions]
            if not any(each.is_refused for each in checked) and not self._receipt.is_refused:
                self._store(self._encode(result), only_if_committed)
        except Exception as error:
            self.keep_nothing(f"{type(error).__name__}: {error}")
        finally:
            self._detach()

    def keep_nothing(self, reason: str) -> None:
        """Log the `reason` why the answer can't be kept, such as that it is a stream.

        The run goes on, so that if the stream writes, a repeat still does not run again.
        """
        self._is_stream = True
        self._expect_flushes()
        log.warning("the answer of %r is not kept for a repeat: %s", self._label, reason)

    def end(self) -> None:
        """End the run without an answer, as after an error. Later writes are not part of it."""
        try:
            self._expect_flushes()
        finally:
            self._detach()

    def _expect_flushes(self) -> None:
        try:
            if self._receipt in self._versions.receipts:
                self._database.expect_flushes(self._versions.location)
        except Exception:  # the handler's own error is the one to raise
            log.warning("the unsaved changes of %r get no receipt", self._label, exc_info=True)

    def _detach(self) -> None:
        self._versions.receipts.pop(self._receipt, None)

    def _covers(self, inner: _Origin) -> bool:
        """Whether `inner` is this same call, as when an adapter and a guard read one marker."""
        outer = self._origin
        # Different handlers may share a `Once`, as under one rule, and each needs its own receipt.
        is_same = inner.scope == outer.scope or (inner.is_guard and inner.handler is outer.handler)
        if not is_same or (inner.once, inner.key) != (outer.once, outer.key):
            return False
        # After the handler has returned a stream, the only part of the same call that has yet to
        # start is a guard on that generator, under an adapter.
        return not self._is_stream or (inner.is_guard and not outer.is_guard)

    def _decide(self, recover: Callable[..., Any] | None) -> None:
        acquisition, found = self._versions.acquisition, self._look_up()
        if found is not None and not found.is_expired:
            if found.payload != self._receipt.payload:
                raise acquisition.error(KeyReused, "this key was used for a different request")
            if self._decode(found):
                event = Event(EventKind.REPLAYED, acquisition.user, self._label, acquisition.waited)
                self._leases[0]._manager.reporter.emit(event)
                return
            if recover is None:
                raise acquisition.error(
                    AnswerLost,
                    "a request with this key has committed, but its answer was not kept; "
                    "look up its outcome, or give Once a recover=",
                )
            self.recover = recover
        self._versions.receipts[self._receipt] = self

    def _look_up(self) -> Found | None:
        with self._database.borrow(self._versions.location) as borrowed:
            transaction, connection = borrowed
            found: Found | None = transaction._look_up(connection, self._versions, self._receipt)
            return found

    def _store(self, answer: bytes, only_if_committed: bool) -> None:
        location, has_committed = self._versions.location, self._receipt.is_written
        with self._database.borrow_for_answer(location, has_committed=has_committed) as borrowed:
            transaction, connection, is_callers = borrowed
            keep = transaction._add_answer if is_callers else transaction._commit_answer
            keep(connection, self._versions, self._receipt, answer, only_if_committed)

    def _encode(self, result: object) -> bytes:
        encoded = self._codec.dumps(result)
        answer = _TEXT + encoded.encode() if isinstance(encoded, str) else _BYTES + encoded
        if len(answer) > 1 + MAX_ANSWER:
            raise ValueError(f"it has {len(answer) - 1:,} bytes, and the limit is {MAX_ANSWER:,}")
        return answer

    def _decode(self, found: Found) -> bool:
        if found.answer is not None:
            kind, encoded = found.answer[:1], found.answer[1:]
            try:
                self.answer = self._codec.loads(encoded.decode() if kind == _TEXT else encoded)
                self.is_replay = True
            except Exception as error:
                log.warning("the kept answer of %r can't be read: %r", self._label, error)
        return self.is_replay


def start_run(
    database: BaseDatabase | None,
    leases: Sequence[Lease],
    call: Call,
    transport: Transport | None = None,
) -> Run | None:
    """None for an ordinary request. `leases` start with the user's own, if it has a user."""
    rule, read = call.rule, call.read
    once, label = rule._once or (transport and transport.once), rule._label
    if not once:
        return None
    if database is None:
        raise LockUsageError(NEEDS_DATABASE)
    if not leases or (versions := leases[0]._versions) is None:
        return None

    if once._key is not None:
        key, scope = read(once._key), ["label", label, *rule._key_scope]
    elif transport is not None:
        key, scope = transport.key(), ["header"]
    else:
        raise LockUsageError(f"the Once of {label!r} needs a key, as there is no header to read")
    if key is None:
        if once._required and not (transport and transport.is_safe):
            raise BadKey("this request needs an idempotency key, and has none", label=label)
        return None
    handler = inspect.unwrap(rule._parameters.handler)
    origin = _Origin(once, key_text(key), scope, handler, rule._is_guard)
    if any(run._covers(origin) for run in versions.receipts.values()):
        return None

    if once._payload is not None:
        payload = digest_of(read(once._payload))
    else:
        payload = digest_of(transport.payload() if transport else None)
    if transport is not None:
        payload = digest_of([transport.target, payload])
    receipt_id = row_id(leases[0]._key, *scope, origin.key)
    receipt = Receipt(receipt_id, payload, once._keep)
    run = Run(
        database, leases, label, receipt, transport.codec if transport else once._codec, origin
    )
    run._decide(once._recover)
    return run


def call_once(run: Run | None, call: Callable[[], Any], recovering: Callable[[Any], Any]) -> Any:
    """The first request's result, or that of `call()`, or of `recovering(recover)` in its place."""
    if run is None:
        return call()
    if run.is_replay:
        return run.answer
    try:
        result = call() if run.recover is None else recovering(run.recover)
    except BaseException:
        run.end()
        raise
    if isinstance(result, GeneratorType):
        run.keep_nothing("it is a stream")
        return _ending(run, result)
    if isinstance(result, CoroutineType | AsyncGeneratorType):  # which the caller refuses
        run.end()
    else:
        run.keep(result)
    return result


def _ending(run: Run, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    def inside() -> Generator[Any, Any, Any]:
        try:
            yield
            return (yield from generator)
        finally:
            (run._detach if was_dropped() else run.end)()

    started = inside()
    was_dropped = watch_for_drop(started)
    next(started)  # a generator that has not started would skip its `finally`
    return started
