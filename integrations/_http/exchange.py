"""One HTTP request's way through the lock and once, whichever framework serves it.

An adapter makes an `Exchange` when the request arrives, and then:

1. calls `route`, as soon as it knows the view;
2. calls `lock` just before the view;
3. runs `lock`, the view and whatever else may call `lock_request` through `run`;
4. calls `keep` with the response, and ends the `turn`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar
from wsgiref.types import WSGIEnvironment

from userlock import AnswerLost, KeyReused, LockUsageError, UserLike, UserLock
from userlock.adapter import BadKey, Rule, Run, Transport, Turn

from .._hooks.snapshots import is_unchanged, snapshot_of
from .answers import MAX_BODY, Answer, Codec, answer_for
from .keys import idempotency_key
from .problems import Refusal
from .settings import Settings

R = TypeVar("R")
T = TypeVar("T")

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_TRY_AGAIN = (307, 308, 401, 403, 408, 409, 429)


class Exchange(ABC, Generic[R]):
    """`R` is the framework's response. A subclass has what is particular to its framework."""

    def __init__(self, environ: WSGIEnvironment) -> None:
        self.environ = environ
        self.turn = Turn(is_new_request=True, on_user=self._on_user)
        self.args: Sequence[object] = ()  # of the view, for `also=` and `once=`
        self.kwargs: Mapping[str, object] = {}
        self.runs: list[Run] = []  # at most one
        self.is_exempt = False  # it runs no view, as after a 404 or a refusal, and needs no lock
        self.is_in_view = False  # `lock` has let it go on, and the view has not ended
        self.is_watched = False  # it has credentials but no user, so its writes are suspect
        self._route: tuple[Settings, Rule] | None = None
        self._has_user = False  # and not merely a guest
        self._has_called_lock = self._is_early = False  # the latter if `lock_request` came first
        self._can_stop = False
        self._recover: Callable[..., Any] | None = None
        self._instead: Callable[[], R] | None = None  # gives the response of a stopped request

    @abstractmethod
    def user(self) -> UserLike | None:
        """Ask the application who has sent the request."""

    @abstractmethod
    def follow_body(self) -> None:
        """Put a `Body` in place of the request's stream, before the view reads from it."""

    @abstractmethod
    def digest(self) -> bytes:
        """Return the digest of the request's query and body."""

    @abstractmethod
    def respond(self, answer: Answer) -> R:
        """Turn a replay or a problem document into a response."""

    @abstractmethod
    def on_refusal(self, refusal: Refusal) -> R | None:
        """Return the application's own response to a refusal, if it has one."""

    @abstractmethod
    def recover(self, recover: Callable[..., Any]) -> R:
        """Call a `Once`'s `recover` as if it were the view."""

    def find_route(self) -> None:
        """Call `route` if that can be done by now, as `lock_request` has come first."""

    def arguments(self) -> tuple[Sequence[object], Mapping[str, object]]:
        return self.args, self.kwargs

    def may_be_guest(self) -> bool:
        """False if the framework has rejected the request's credentials."""
        return True

    def on_error(self, error: Exception) -> R:
        """Taking the lock has failed in some other way than by a refusal."""
        raise error

    def on_locked(self) -> None:
        """The request has got its first lock."""

    def on_key(self) -> None:
        """The request has a key, and is no replay, so its response will be kept."""

    def discard(self, result: Any) -> None:
        """A view has swallowed its interruption and returned this, which will not be sent."""

    def has_credentials(self) -> bool:
        return bool(self.environ.get("HTTP_AUTHORIZATION"))

    def changed_session(self) -> dict[str, Any] | None:
        """The session's data, if the request has changed it."""
        return None

    def route(self, settings: Settings, rule: Rule) -> None:
        self._route = (settings, rule)
        if rule.kind != "read-only" and (
            settings.may_have_key(self.environ) or rule.reads_arguments
        ):
            self.follow_body()

    def run(self, step: Callable[[], T]) -> T | R:
        """Return `step()`, or the adapter's own response if the request is stopped meanwhile."""
        could_stop, result = self._can_stop, None
        try:
            self._can_stop = True
            with self.turn.interruptible():
                result = step()
        finally:
            self._can_stop = could_stop
            self.is_in_view &= could_stop  # an outer `run` has the view
        if (instead := self._instead) is None:
            return result
        self._instead, self.is_in_view = None, False
        if result is not None:
            self.discard(result)
        return instead()

    def lock(self) -> None:
        """Take the lock of the user whom the application names, or of the guest."""
        settings, rule = self._routed()
        is_locked = rule.kind != "read-only"
        self._has_called_lock = True
        if self._is_early:
            self._stop_if(self._look_up)
        user = self.user() if is_locked else None
        if user is not None:
            settings.locks.lock_request(user)
        elif not self.turn.leases:
            is_guest = is_locked and self.may_be_guest()
            guest = settings.guest_of(self.environ) if is_guest else None
            self._stop_if(partial(self._take, guest, is_guest=True))
            if is_locked and self.has_credentials():
                self.is_watched = True
                # A hook before the view may change every session, as to make it permanent.
                is_login = partial(self._is_login, snapshot_of(self.changed_session()))
                self.turn.watch(settings.locks, rule, self._user_by_now, is_login)
        self.is_in_view = True
        self._recover_if_due()

    def asks_for_retry(self, response: object) -> bool:
        """What the `Once`'s `retry_if` says of the framework's own response."""
        return True in [run.asks_for_retry(response) for run in self.runs[-1:]]

    def keep(self, status: int, answer: Answer | None, asks_for_retry: bool) -> None:
        """Keep the response for repeats. `answer` is None for a stream."""
        is_failure = asks_for_retry or status in _TRY_AGAIN
        for run in self.runs:
            if status >= 500:
                run.end()
            elif answer is None:
                run.keep_nothing("it is a stream", only_if_committed=is_failure)
            elif len(answer.body) > MAX_BODY:
                reason = f"its body has over {MAX_BODY:,} bytes"
                run.keep_nothing(reason, only_if_committed=is_failure)
            else:
                run.keep(answer, only_if_committed=is_failure)

    def _routed(self) -> tuple[Settings, Rule]:
        if self._route is None:
            self.find_route()
        if self._route is None:
            raise LockUsageError(
                "lock_request() was called before the request had a route, or in one that "
                "no adapter covers"
            )
        return self._route

    def _is_login(self, session_before: object) -> bool:
        return not is_unchanged(self.changed_session(), session_before)

    def _user_by_now(self) -> UserLike | None:
        try:
            return self.user()
        except Exception:  # as in a teardown, where the request is gone; the write is reported
            return None

    def _on_user(self, locks: UserLock, user: UserLike) -> None:
        if self.is_exempt:
            return
        settings, rule = self._routed()
        if locks is not settings.locks:
            raise LockUsageError("call lock_request() on the UserLock that the adapter has")
        if rule.kind == "read-only":
            return
        if self._can_stop:
            self._stop_if(partial(self._take, user))
            self._recover_if_due()
            return
        # No view can be stopped here, so a refusal or a repeat is an error like any other.
        self.turn.take(locks, rule, lambda: user, *self.arguments())
        self._is_early = not self._has_called_lock
        if self._has_called_lock and (run := self._start_run(is_guest=False)) is not None:
            if run.is_replay or run.recover is not None:
                raise AnswerLost("a request with this key has run already")
            self.runs.append(run)
            run.keep_nothing("its user became known only after the view had returned")

    def _stop_if(self, step: Callable[[], Callable[[], R] | None]) -> None:
        """`step` returns what gives the response, if the view must not go on."""
        try:
            instead = step()
        except Exception as error:  # a view that caught this would go on without its lock
            instead = partial(self.on_error, error)
        if instead is not None:
            self._stop(instead)

    def _take(self, user: UserLike | None, *, is_guest: bool = False) -> Callable[[], R] | None:
        (settings, rule), turn, was_locked = self._routed(), self.turn, bool(self.turn.leases)
        args, kwargs = ((), {}) if user is None else self.arguments()
        refusal: Refusal | None = turn.take(
            settings.locks, rule, lambda: user, args, kwargs, on_refusal=lambda e: e
        )
        if refusal is not None:
            return partial(self._refuse, refusal)
        if turn.leases and not was_locked:
            self.on_locked()
        return self._look_up(is_guest=is_guest)

    def _look_up(self, *, is_guest: bool = False) -> Callable[[], R] | None:
        try:
            run = self._start_run(is_guest=is_guest)
        except (BadKey, AnswerLost, KeyReused) as error:
            return partial(self.respond, answer_for(error))
        if run is not None and run.is_replay:
            return partial(self.respond, run.answer)
        if run is not None:
            self.runs.append(run)
            self._recover = run.recover
            self.on_key()
        return None

    def _start_run(self, *, is_guest: bool) -> Run | None:
        if self._has_user:  # the key is the first user's
            return None
        self._has_user, get = not is_guest, self.environ.get
        while self.runs:  # a guest's, whose cookie must not be enough to get this user's answer
            self.runs.pop().end()
        is_safe = get("REQUEST_METHOD") in _SAFE_METHODS
        # Nobody has checked a guest's credentials, so its repeat must bring the same ones.
        names = ["REQUEST_METHOD", "SCRIPT_NAME", "PATH_INFO", *["HTTP_AUTHORIZATION"] * is_guest]
        target = "".join([get(each, "") for each in names])
        key = partial(idempotency_key, None if is_safe else get("HTTP_IDEMPOTENCY_KEY"))
        once, codec = self._routed()[0].once, Codec(self.environ)
        return self.turn.start_run(Transport(once, target, key, self.digest, codec, is_safe))

    def _refuse(self, refusal: Refusal) -> R:
        self.is_exempt = True  # an error page that shows who is logged in must not wait again
        own = self.on_refusal(refusal)
        return self.respond(answer_for(refusal)) if own is None else own

    def _recover_if_due(self) -> None:
        """Not before the view's turn, as `recover` needs what the hooks before the view set up."""
        if self.is_in_view and (recover := self._recover) is not None:
            self._recover = None
            self._stop(partial(self.recover, recover))

    def _stop(self, instead: Callable[[], R]) -> NoReturn:
        self._instead = instead
        self.turn.interrupt()
