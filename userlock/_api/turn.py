"""One request's lock, as an adapter takes it."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import GEN_SUSPENDED, getgeneratorstate
from itertools import chain
from math import inf
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from .._errors import LockBusy, LockUnavailable, LockUsageError
from .._handlers.call import Call
from .._handlers.rule import Rule
from .._leases import freshness
from .._leases.lease import Lease
from .._leases.ownership import PortableHoldings, owned, with_holdings
from .._leases.requests import Interruption, Request
from .._mode import Mode
from .._runtime.finalizers import call_in_finalizer, watch_for_drop
from .._runtime.watched_exit import WatchedExit
from .._sql.keys import Transport
from .._sql.run import Run, call_once, start_run
from .._sql.unlocked import UnlockedWrites
from .._user import User, UserLike, to_user
from .hold import Hold
from .lock import UserLock
from .refusals import answer_refusal

T = TypeVar("T")


class Turn:
    """One request's lock, for a framework that takes it in one place and ends it in another.

    Make it where the request arrives. As a context manager it ends with its block, unless `cover`
    has passed it on. A turn that is dropped ends too. Until it is suspended or ended, a later turn
    on its thread is part of the same request, and re-enters.

    `is_new_request` says that the request has come from outside, and not from this thread's own
    code. It then waits for a user whom the thread keeps for an earlier request's transaction.
    `on_user(locks, user)` makes `UserLock.lock_request` work, and is called by it. It should `take`
    the lock, and call `interrupt` if the view must not go on.
    """

    def __init__(
        self,
        *,
        is_new_request: bool = False,
        on_user: Callable[[UserLock, UserLike], object] | None = None,
    ) -> None:
        self._holds: list[Hold[dict[str, Lease]]] = []
        self._entered = self._passed_on = self._ended = self._may_run = False
        self._exit_watch: object = None
        self.refused = False
        """Whether `take` has answered through its `on_refusal`."""
        self._runs: list[Run] = []
        self._taken: tuple[UserLock, list[Lease], Call] | None = None  # by the last `take`
        self._stream: Generator[Any, Any, Any] | None = None  # what `cover` runs
        self._request = Request(is_new_request, on_user)
        self._holdings = PortableHoldings(self._request)
        self._holdings.resume()

    @property
    def leases(self) -> tuple[Lease, ...]:
        """A `Lease` for each user that was taken. It is empty if anonymous or read-only."""
        return tuple(self._request.leases)

    @property
    def is_enforced(self) -> bool:
        """Whether it has taken a user in the mode ENFORCE.

        If not, the adapter must not fail a request that would have worked without the lock.
        """
        taken = [lease._acquisition for lease in self.leases]
        return any(each is not None and each.mode is Mode.ENFORCE for each in taken)

    def take(
        self,
        locks: UserLock,
        rule: Rule,
        user: Callable[[], UserLike | None] | str,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        within: float = inf,
        on_refusal: Callable[[LockBusy | LockUnavailable], T] | None = None,
    ) -> T | None:
        """Take the request's lock from `locks` as `rule` says, or raise what `hold` would.

        `user` is a function without arguments that gives the user, or the name of a parameter of
        the handler. `args` and `kwargs` are the handler's arguments, from which that parameter,
        `also=` and `once=` are read. `within` shortens the wait to that many seconds. `user` is not
        called for a read-only request, nor is `also=` for an anonymous one.

        With `on_refusal`, a `LockBusy` or `LockUnavailable` is not raised. Instead `refused` is
        set, and what `on_refusal(error)` gives is returned. The handler must not run then.
        """
        self._may_run = False
        try:
            call = Call(rule, args, kwargs or {})
            hold = locks._hold_for(call, user, within)
            if hold is None:
                self._request.watch = UnlockedWrites(rule._label, locks._emit)
            else:
                self._holds.append(hold)  # first, so that no interrupt can come between the two
                self._request.leases += [each for each in hold.__enter__().values() if each.user]
                self._taken = (locks, hold.leases_in_order(), call)
            self._may_run = True
        except (LockBusy, LockUnavailable) as refusal:
            if not [each for each in owned() if each.user]:
                freshness.note_unlocked(is_refused=True)
            if on_refusal is None:
                raise
            self.refused = True
            return answer_refusal(refusal, on_refusal)
        return None

    def call(
        self, handler: Callable[[], T], recovering: Callable[[Callable[..., Any]], T] | None = None
    ) -> T:
        """After `take`, return `handler()`, unless its `once=` finds that the request is a repeat.

        Then it returns the first request's result, or raises `AnswerLost` or `KeyReused`. A
        `recover` is called with the arguments that `take` got, or else by `recovering(recover)`.
        Unless `take` has succeeded, or once the turn has ended, it raises `LockUsageError`.
        """
        self._refuse_unless_taken()
        if self._taken is None:
            return handler()
        run, read = self._start_run(None), self._taken[2].read
        result: T = call_once(run, handler, recovering or read)
        return result

    def start_run(self, transport: Transport) -> Run | None:
        """Look up the request's key, for a protocol that has keys of its own or answers later.

        Use it after `take`, in place of `call`. It returns a `Run` that says what to do, or None
        for a request without a key. It may raise `BadKey`, `AnswerLost` or `KeyReused`.
        """
        self._refuse_unless_taken()
        if (run := self._start_run(transport)) is not None:
            self._runs.append(run)
        return run

    def watch(
        self,
        locks: UserLock,
        rule: Rule,
        user: Callable[[], UserLike | None],
        is_login: Callable[[], bool] = bool,
    ) -> None:
        """Watch the writes of a request that has credentials, but for which `take` found no user.

        If it commits a write without having taken a hold, and `is_login()` is false, `user()` is
        asked again. If that names a user whose commits are checked and enforced, the commit raises
        `LockUsageError`. Otherwise the write is reported as the event `unlocked_write`, unless the
        request is a guest's and still has no user.
        """

        def find_user() -> User | None:
            return None if (found := user()) is None else to_user(found, locks._region)

        must_refuse = partial(locks._is_enforced_in, rule._label)
        watch = UnlockedWrites(rule._label, locks._emit, find_user, is_login, must_refuse)
        watch.is_guest = bool(self.leases)
        self._request.watch, self._request.has_hold = watch, False  # a guest's hold does not count

    def interrupt(self) -> NoReturn:
        """In `on_user`, stop the view, up to the `interruptible` block around it.

        It raises a `BaseException`. If the view swallows that, its later writes are refused.
        """
        self._request.is_interrupted = True
        raise Interruption

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Run a view in this `with` block, which ends early and silently after `interrupt`."""
        request, was_unwinding = self._request, self._request.is_unwinding
        try:
            request.is_unwinding = True
            yield
        except Interruption:
            request.is_interrupted = False
        except Exception:  # the view has swallowed the interruption, and has then failed
            if not request.is_interrupted:
                raise
        finally:
            request.is_unwinding = was_unwinding

    def cover(self, body: Iterable[T]) -> Generator[T, Any, Any]:
        """Wrap `body` in a generator that keeps the lock until it is finished, closed or dropped.

        The turn then outlives its `with` block. The body owns the leases while it runs, and between
        its items nobody does.
        """

        def inside() -> Generator[Any, Any, Any]:
            has_returned = False
            try:
                try:
                    yield
                    # chain() hides close(), which `yield from` would call a second time.
                    result = yield from body if isinstance(body, Generator) else chain(body)
                    has_returned = True
                    return result
                finally:
                    if hasattr(body, "close"):
                        body.close()
            finally:
                self._finish(has_returned=has_returned, is_own_request=not was_dropped())

        def start() -> Generator[Any, Any, Any]:
            self._stream = inside()
            return self._stream

        self.suspend()
        covered = with_holdings(start, self._holdings)
        was_dropped = watch_for_drop(covered)
        next(covered)  # a generator that has not started would skip its `finally`
        self._passed_on = True
        return covered

    def suspend(self) -> None:
        """Stop owning the turn's leases, as this thread is about to serve another request."""
        if not self._ended:
            self._holdings.suspend()

    def end(self) -> None:
        """Release the lock. It is safe to repeat, and to call from any thread."""
        request, watch = self._request, self._request.watch
        try:
            for run in self._runs:  # a hold outside this turn may go on
                run._detach()
            for hold in self._holds:
                hold.__exit__(None, None, None)
        finally:
            self._ended, self._taken, request.on_user, request.watch = True, None, None, None
            self._holdings.end()
        if watch is not None and not request.has_hold:
            watch.report()

    def _start_run(self, transport: Transport | None) -> Run | None:
        if self._taken is None:
            return None
        locks, leases, call = self._taken
        return start_run(locks._database, locks._identities, leases, call, transport)

    def _refuse_unless_taken(self) -> None:
        if self._ended or not self._may_run:
            why = "has ended" if self._ended else "has not got its lock from take()"
            raise LockUsageError(f"this Turn {why}, so its handler must not run")

    def _finish(self, *, has_returned: bool, is_own_request: bool = True) -> None:
        """End the turn, and first give its receipt to the changes that are not flushed yet."""
        try:
            for run in self._runs if is_own_request else ():
                (run.complete if has_returned else run.end)()
        finally:
            self.end()

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def _exit(self, kind: object = None, *_: object) -> None:
        if not self._passed_on:
            self._finish(has_returned=kind is None)
        self._exit_watch = None

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = WatchedExit(_exit)

    def _abandon(self, _: object = None) -> None:
        for hold in self._holds:
            hold._abandon()

    def __del__(self) -> None:
        try:
            # The collector may come here before it closes the body, whose clean-up needs the lock.
            if self._stream is not None and getgeneratorstate(self._stream) == GEN_SUSPENDED:
                call_in_finalizer(self._holdings.run, self._stream.close)
        finally:
            self._abandon()
