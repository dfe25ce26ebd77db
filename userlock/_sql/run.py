"""Once: whether a request with a key runs, is replayed or is refused, and what is kept of it."""

from collections.abc import Callable, Generator, Sequence
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from .._errors import AnswerLost, KeyReused, LockUsageError, UserLockError
from .._events import Event, EventKind
from .._handlers.call import Call
from .._leases.lease import Lease
from .._log import log, log_sparingly
from .._once import Codec
from .._runtime.finalizers import watch_for_drop
from .answers import decode, encode, is_timeout
from .database import BaseDatabase
from .identities import Identities
from .keys import Key, Transport, key_of
from .receipts import Found, Receipt, found_in
from .run_receipts import RunReceipts

E = TypeVar("E", bound=UserLockError)

NEEDS_DATABASE = "once= keeps its receipts in your SQL database, so give the UserLock a database="


class Run:
    """One request that has a key and is under its lock, as `Turn.start_run` gives it.

    If `is_replay`, send `answer` and do not call the handler. Otherwise call `recover` if that is
    set, or else the handler, and give the result to `keep` before the lock is released.
    """

    def __init__(
        self, database: BaseDatabase, leases: Sequence[Lease], key: Key, codec: Codec | None
    ) -> None:
        self._database = database
        self._lease = leases[0]  # of the user whose key it is
        self._receipts = RunReceipts(database, leases)
        self._key = key
        self._codec = codec
        self._label = key.call.rule._label
        self._is_stream = self._is_failure = self._is_over = False
        self.is_replay = False
        """Whether an earlier request with this key has left its answer."""
        self.answer: Any = None
        """That answer, decoded, if `is_replay`."""
        self.recover: Callable[..., Any] | None = None
        """What to call in the handler's place, if an earlier request committed without an answer.
        """

    def asks_for_retry(self, result: object) -> bool:
        """Return what the `Once`'s `retry_if` says of `result`. If that raises, it is False."""
        retry_if = self._key.once._retry_if
        try:
            return retry_if is not None and bool(retry_if(result))
        except Exception as error:
            if is_timeout(error):
                raise
            log_sparingly("retry_if of %r raised, so the answer counts", self._label, exc_info=True)
            return False

    def keep(self, result: object, *, only_if_committed: bool | None = None) -> None:
        """Keep `result` as the answer for repeats. A failure to keep it is reported, not raised.

        `only_if_committed` is for a result that says "try again". It is then kept only if the
        handler has committed a write, so that otherwise a repeat runs. It defaults to
        `asks_for_retry(result)`.
        """
        try:
            is_failure = (
                self.asks_for_retry(result) if only_if_committed is None else only_if_committed
            )
            try:
                answer = encode(result, self._codec)
            except ValueError as error:
                answer = None
                self._report_not_stored(str(error), error)
            self._store(answer, is_failure)
        finally:
            self._detach()

    def keep_nothing(self, reason: str, *, only_if_committed: bool = False) -> None:
        """Report the `reason` why the answer can't be kept, such as that it is a stream.

        The run goes on, so that the stream's writes carry its receipt. Call `complete` once the
        stream has ended without an error. `only_if_committed` is as for `keep`.
        """
        self._is_stream, self._is_failure = True, only_if_committed
        self._receipts.expect_flushes()
        self._report_not_stored(reason)

    def complete(self) -> None:
        """After `keep_nothing`, note that the handler has returned, so that a repeat does not run.

        A `Turn` calls this when its `with` block, or what it covers, ends without an error.
        """
        try:
            if self._is_stream:
                self._store(None, self._is_failure)
        finally:
            self.end()

    def end(self) -> None:
        """End the run without an answer, as after an error. Later writes are not part of it."""
        try:
            if not self._is_over:
                self._receipts.expect_flushes()
                if self._key.forget_changed_arguments():
                    self._or_report(self._receipts.update)
        finally:
            self._detach()

    def _detach(self) -> None:
        self._is_over = True
        self._receipts.detach()

    def _store(self, answer: bytes | None, is_failure: bool) -> None:
        if not self._is_over:
            self._receipts.expect_flushes()
            self._key.forget_changed_arguments()
            self._or_report(lambda: self._receipts.store(answer, is_failure=is_failure))
            self._is_over = True

    def _or_report(self, store: Callable[[], None]) -> None:
        """The handler has done its work, so its caller must get the result all the same."""
        try:
            store()
        except Exception as error:
            if not self._database._is_own_error(error):
                raise
            self._report_not_stored(f"{type(error).__name__}: {error}", error)

    def _report_not_stored(self, reason: str, cause: Exception | None = None) -> None:
        log.warning("the answer of %r is not kept for a repeat: %s", self._label, reason)
        self._emit(EventKind.ANSWER_NOT_STORED, cause)

    def _emit(self, kind: EventKind, cause: Exception | None = None) -> None:
        event = Event(kind, self._lease.user, self._label, self._lease.waited, cause=cause)
        self._lease._manager.reporter.emit(event)

    def _covers(self, inner: Key) -> bool:
        """Whether `inner` is this same call, as when an adapter and a guard read one marker."""
        outer, is_guard = self._key, inner.call.rule._is_guard
        # Different handlers may share a `Once`, as under one rule, and each needs its own receipt.
        is_same = inner.scope == outer.scope or (is_guard and inner.handler is outer.handler)
        if not is_same or (inner.once, inner.text) != (outer.once, outer.text):
            return False
        # After the handler has returned a stream, the only part of the same call that has yet to
        # start is a guard on that generator, under an adapter.
        return not self._is_stream or (is_guard and not outer.call.rule._is_guard)

    def _decide(self) -> bool:
        """Set `answer` or `recover`, or raise, or get ready to run. False if it loses its claim."""
        key = self._key
        ids = key.ids(self._lease._key)
        by_database = self._receipts.look_up(ids)

        def found(receipt_id: str) -> list[Found]:
            return [each for rows in by_database if (each := found_in(rows, receipt_id))]

        is_taken = True in [key.is_of_another_handler(each.details) for each in found(ids[0])]
        receipt_id = ids[-1] if is_taken or found(ids[-1]) else ids[0]
        if earlier := found(receipt_id):
            self._refuse_other_request(earlier)
            if self._replay(earlier):
                return True
            self._recover_or_raise()

        details = key.details if key.details() else None
        new = [Receipt(receipt_id, key.payload, key.once._keep, r, details) for r in by_database]
        self._receipts.prepare(new)
        return not key.once._claim_first or bool(earlier) or self._receipts.claim()

    def _refuse_other_request(self, earlier: list[Found]) -> None:
        for row, details in earlier[:1]:
            if self._key.is_of_namesake(details):
                raise self._error(
                    LockUsageError,
                    f"this key was used for another handler that is also called {self._label!r}; "
                    "give each a label=",
                )
            if difference := self._key.difference_from(row.payload, details):
                error = self._error(KeyReused, f"this key was used for {difference}")
                self._emit(EventKind.KEY_REUSED, error)
                raise error

    def _replay(self, earlier: list[Found]) -> bool:
        for stored in [each.row.answer for each in earlier if each.row.answer is not None][:1]:
            try:
                self.answer = decode(stored, self._codec)
            except ValueError as error:
                log.warning("the kept answer of %r can't be read: %s", self._label, error)
            else:
                self.is_replay = self._is_over = True
                self._emit(EventKind.REPLAYED)
        return self.is_replay

    def _recover_or_raise(self) -> None:
        error = self._error(
            AnswerLost,
            "a request with this key has committed, but its answer was not kept; "
            "look up its outcome, or give Once a recover=",
        )
        self._emit(EventKind.ANSWER_LOST, error)
        self.recover = self._key.once._recover
        if self.recover is None:
            raise error

    def _error(self, kind: type[E], message: str) -> E:
        return kind(message, user=self._lease.user, key=self._lease._key, label=self._label)


def start_run(
    database: BaseDatabase | None,
    identities: Identities,
    leases: Sequence[Lease],
    call: Call,
    transport: Transport | None = None,
) -> Run | None:
    """None for an ordinary request. `leases` start with the user's own, if it has a user."""
    if not (once := call.rule._once or (transport and transport.once)):
        return None
    if database is None:
        raise LockUsageError(NEEDS_DATABASE)
    if not leases or leases[0]._versions is None or not (key := key_of(once, call, transport)):
        return None
    if True in [run._covers(key) for run in leases[0]._versions.receipts.values()]:
        return None
    key.read_request(identities)
    codec = (transport and transport.codec) or once._codec
    # A run that loses its claim looks again, and then finds the winner's receipt.
    for _ in range(2):
        if (run := Run(database, leases, key, codec))._decide():
            if transport is not None:  # else call_once does so, where it can undo it
                run._receipts.attach(run)
            return run
    raise run._error(AnswerLost, "another request has claimed this key")


def call_once(run: Run | None, call: Callable[[], Any], recovering: Callable[[Any], Any]) -> Any:
    """The first request's result, or that of `call()`, or of `recovering(recover)` in its place."""
    if run is None:
        return call()
    if run.is_replay:
        return run.answer
    try:
        # A run that stayed attached would pass a repeat in the same hold off as part of itself.
        run._receipts.attach(run)
        result = call() if run.recover is None else recovering(run.recover)
        if isinstance(result, GeneratorType):
            run.keep_nothing("it is a stream")
            return _ending(run, result)
        if isinstance(result, CoroutineType | AsyncGeneratorType):  # which the caller refuses
            run.end()
        else:
            run.keep(result)
    except BaseException:
        run.end()
        raise
    return result


def _ending(run: Run, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    def inside() -> Generator[Any, Any, Any]:
        try:
            yield
            result = yield from generator
            run.complete()
            return result
        finally:
            (run._detach if was_dropped() else run.end)()

    started = inside()
    was_dropped = watch_for_drop(started)
    next(started)  # a generator that has not started would skip its `finally`
    return started
