"""What every adapter is made of, for adapting a framework or a SQL library of your own."""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from inspect import GEN_SUSPENDED, getgeneratorstate
from itertools import chain
from math import inf
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ._api.hold import Hold
from ._api.lock import UserLock
from ._errors import BadKey, LockBusy, LockUnavailable, LockUsageError
from ._handlers.call import Call
from ._handlers.rule import Rule
from ._handlers.rules import Rules
from ._leases.lease import Lease
from ._leases.ownership import PortableHoldings, owned, with_holdings
from ._log import log_sparingly
from ._mode import Mode
from ._runtime.finalizers import call_in_finalizer, watch_for_drop
from ._runtime.watched_exit import WatchedExit
from ._sql.database import BaseDatabase
from ._sql.run import Run, Transport, call_once, start_run
from ._sql.transaction import Transaction
from ._user import UserLike

__all__ = ["BadKey", "BaseDatabase", "Rule", "Rules", "Run", "Transaction", "Transport", "Turn"]

T = TypeVar("T")


class Turn:
    """One request's lock, for a framework that takes it in one place and ends it in another.

    Make it where the request arrives. As a context manager it ends with its block, unless `cover`
    has passed it on. A turn that is dropped ends too. Until it is suspended or ended, a later turn
    on its thread is part of the same request, and re-enters.
    """

    def __init__(self) -> None:
        self._holds: list[Hold[Mapping[str, Lease]]] = []
        self._entered = self._passed_on = self._ended = self._may_run = False
        self._exit_watch: object = None
        self.leases: tuple[Lease, ...] = ()
        """A `Lease` for each user that was taken. It is empty if anonymous or read-only."""
        self.refused = False
        """Whether `take` has answered through its `on_refusal`."""
        self._run: Run | None = None
        self._request: tuple[BaseDatabase | None, list[Lease], Call] | None = None
        self._stream: Generator[Any, Any, Any] | None = None  # what `cover` runs
        self._holdings = PortableHoldings()
        self._holdings.resume()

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
            if hold is not None:
                # Inside another hold, the caller's open transaction is that hold's work.
                if locks._database is not None and hold._users and not owned():
                    hold.settle_mode()  # first, since a mode hook may read rows as well
                    locks._database.drop_stale(hold._users.values())
                self._holds.append(hold)  # first, so that no interrupt can come between the two
                self.leases += tuple([each for each in hold.__enter__().values() if each.user])
                self._request = (locks._database, hold.leases_in_order(), call)
            self._may_run = True
        except (LockBusy, LockUnavailable) as refusal:
            if on_refusal is None:
                raise
            self.refused = True
            return _answer(refusal, on_refusal)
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
        if self._request is None:
            return handler()
        run = start_run(*self._request)
        result: T = call_once(run, handler, recovering or self._request[2].read)
        return result

    def start_run(self, transport: Transport) -> Run | None:
        """Look up the request's key, for a protocol that has keys of its own or answers later.

        Use it after `take`, in place of `call`. It returns a `Run` that says what to do, or None
        for a request without a key. It may raise `BadKey`, `AnswerLost` or `KeyReused`.
        """
        self._refuse_unless_taken()
        if self._request is None:
            return None
        self._run = start_run(*self._request, transport)
        return self._run

    def cover(self, body: Iterable[T]) -> Generator[T, Any, Any]:
        """Wrap `body` in a generator that keeps the lock until it is finished, closed or dropped.

        The turn then outlives its `with` block. The body owns the leases while it runs, and between
        its items nobody does.
        """

        def inside() -> Generator[Any, Any, Any]:
            try:
                try:
                    yield
                    # chain() hides close(), which `yield from` would call a second time.
                    return (yield from body if isinstance(body, Generator) else chain(body))
                finally:
                    if hasattr(body, "close"):
                        body.close()
            finally:
                self._finish(is_own_request=not was_dropped())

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
        self._ended, self._request = True, None
        self._holdings.end()
        if self._run is not None:  # a block outside this turn may go on
            self._run._detach()
        for hold in self._holds:
            hold.__exit__(None, None, None)

    def _refuse_unless_taken(self) -> None:
        if self._ended or not self._may_run:
            why = "has ended" if self._ended else "has not got its lock from take()"
            raise LockUsageError(f"this Turn {why}, so its handler must not run")

    def _finish(self, *, is_own_request: bool = True) -> None:
        """End the turn, and first give its receipt to the changes that are not flushed yet."""
        try:
            if self._run is not None and is_own_request:
                self._run.end()
        finally:
            self.end()

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def _exit(self, *_: object) -> None:
        if not self._passed_on:
            self._finish()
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


def _answer(refusal: LockBusy | LockUnavailable, on_refusal: Callable[[Any], T]) -> T:
    is_answered = True
    try:
        return on_refusal(refusal)
    except BaseException as error:
        is_answered = error is not refusal  # one that is raised again is the caller's to log
        raise
    finally:
        if is_answered:
            message = f"a request was refused with {type(refusal).__name__}: %r of %r: %s"
            about = (refusal.label, str(refusal.user), refusal)
            log_sparingly(message, *about, level=logging.WARNING)
