"""A dispatcher for packet servers: every command passes the same behaviors to its handler."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeAlias, TypeVar

from ._api.guard import name_of
from ._api.lock import UserLock
from ._errors import LockBusy, LockUnavailable, LockUsageError
from ._leases.ownership import owned, requests_of_caller
from ._leases.units import units_of_caller
from ._options import check_callable
from ._sql.connection import BaseConnection
from ._user import UserLike
from .adapter import Rule, Rules, Turn

__all__ = ["Behavior", "LockBehavior", "Pipeline", "UnknownCommand"]

C = TypeVar("C")
R = TypeVar("R")

Behavior: TypeAlias = Callable[[Any, Callable[[Any], Any]], Any]
"""A step of a pipeline, `(command, call_next) -> result`.

It goes on by returning `call_next(command)`, or else gives the result itself.
"""

# Not carried by call_next, which a behavior that wraps the LockBehavior may replace.
_sending: ContextVar[tuple[type, Callable[[Any], Any]] | None] = ContextVar(
    "userlock.sending", default=None
)

# What takes the handler's place, on its way from the LockBehavior to the pipeline's next step.
_recover: ContextVar[Callable[[Any], Any] | None] = ContextVar("userlock.recover", default=None)


class UnknownCommand(LockUsageError, LookupError):
    """No handler is registered for the command's class."""


class Pipeline:
    """Sends each command through `behaviors`, in order, to the handler of its exact class."""

    def __init__(self, behaviors: Iterable[Behavior] = ()) -> None:
        self._behaviors = tuple(behaviors)
        for behavior in self._behaviors:
            check_callable("a behavior", behavior)
        self._handlers: dict[type, Callable[[Any], Any]] = {}

    def handler(self, kind: type[C]) -> Callable[[Callable[[C], R]], Callable[[C], R]]:
        """Return a decorator that registers the one handler of the command class `kind`.

        A second handler for the same class raises `LockUsageError`.
        """
        if not isinstance(kind, type):
            raise LockUsageError(f"write @pipeline.handler(CommandClass); {kind!r} is not a class")

        def register(handler: Callable[[C], R]) -> Callable[[C], R]:
            check_callable("a handler", handler)
            if kind in self._handlers:
                raise LockUsageError(
                    f"{kind.__name__} is handled by {name_of(self._handlers[kind])!r} already, "
                    f"so {name_of(handler)!r} can't handle it too"
                )
            self._handlers[kind] = handler
            return handler

        return register

    def send(self, command: object) -> Any:
        """Pass `command` through the behaviors to its handler, and return the result.

        It raises `UnknownCommand` if the command's class has no handler.
        """
        kind = type(command)
        if kind not in self._handlers:
            raise UnknownCommand(
                f"{kind.__name__} has no handler; add one with @pipeline.handler({kind.__name__})"
            )
        with Turn(is_new_request=True) if _is_from_outside() else nullcontext():
            return self._run(0, kind, self._handlers[kind], command)

    def audit(self) -> list[tuple[str, str]]:
        """List each command class's name with "locked", "scoped", "read-only" or "unlocked".

        At the end comes each of the `LockBehavior`'s rules that has no effect, as an "unmatched
        rule" or a "shadowed rule".
        """
        lock = next((each for each in self._behaviors if isinstance(each, LockBehavior)), None)
        found = [
            (kind.__name__, lock._rule(kind, handler).kind if lock else "unlocked")
            for kind, handler in self._handlers.items()
        ]
        return sorted(found) + (lock._rules.unmatched(name for name, _ in found) if lock else [])

    def _run(
        self, position: int, kind: type, handler: Callable[[Any], Any], command: object
    ) -> Any:
        if type(command) is not kind:  # it could need another lock than the one taken
            raise LockUsageError(
                f"a behavior replaced a {kind.__name__} with a {type(command).__name__}; "
                "use send() for a command of another class"
            )
        is_behavior = position < len(self._behaviors)
        if (recover := _recover.get()) is not None:
            handler = recover
            _recover.set(None)  # so that a command which is sent from here on has its own handler
        # Set at each step, as a behavior may call the next one later, or in another thread.
        outer = _sending.set((kind, self._handlers[kind]) if is_behavior else None)
        try:
            if is_behavior:
                call_next = partial(self._run, position + 1, kind, handler)
                return self._behaviors[position](command, call_next)
            return handler(command)
        finally:
            _sending.reset(outer)


class LockBehavior:
    """A behavior that runs the rest of the pipeline under the lock of `user(command)`.

    A user of None is anonymous, and takes no lock. If the lock is refused, `on_refusal(command,
    error)` gives the result. Without it, and for a command that another handler has sent, the
    `LockBusy` or `LockUnavailable` is raised. `rules` maps globs over the names of command classes
    to `read_only` or `locking(...)`.
    """

    def __init__(
        self,
        locks: UserLock,
        *,
        user: Callable[[Any], UserLike | None],
        on_refusal: Callable[[Any, LockBusy | LockUnavailable], Any] | None = None,
        rules: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        check_callable("user", user)
        if on_refusal is not None:
            check_callable("on_refusal", on_refusal)
        self._rules = Rules(rules)
        self._locks = locks
        self._user = user
        self._on_refusal = on_refusal

    def __call__(self, command: C, call_next: Callable[[C], Any]) -> Any:
        rule = self._rule_for(command, call_next)
        with Turn(is_new_request=_is_from_outside()) as turn:
            user, refuse = partial(self._user, command), partial(self._refuse, command)
            answer = turn.take(self._locks, rule, user, (command,), on_refusal=refuse)
            if turn.refused:
                return answer
            result = turn.call(
                partial(call_next, command), partial(_recovering, command, call_next)
            )
            if isinstance(result, CoroutineType | AsyncGeneratorType):
                if inspect.iscoroutine(result):
                    result.close()
                raise LockUsageError(f"the handler of {type(command).__name__} must not be async")
            return turn.cover(result) if isinstance(result, GeneratorType) else result

    def _refuse(self, command: object, refusal: LockBusy | LockUnavailable) -> Any:
        # A handler that sent this command may be half done, and "try again" would be wrong.
        if self._on_refusal is None or self._locks.current() is not None:
            raise refusal
        return self._on_refusal(command, refusal)

    def _rule(self, kind: type, handler: Callable[[Any], Any], label: str = "") -> Rule:
        label = label or name_of(handler)
        rule = Rule(label, *self._rules.marked(kind.__name__), kind, handler)
        if rule._label == label:  # handlers may all be named `handle`
            rule._key_scope = [kind.__qualname__]
        return rule

    def _rule_for(self, command: object, call_next: Callable[[Any], Any]) -> Rule:
        kind, sending = type(command), _sending.get()
        if sending is not None and sending[0] is kind:
            return self._rule(*sending)
        # In another dispatcher, call_next may be the handler.
        return self._rule(kind, call_next, kind.__name__)


def _is_from_outside() -> bool:
    """Whether a command is a request of its own, and not a step of its sender's work.

    If so, it waits for an earlier command's uncommitted writes, even on the same thread.
    """
    if owned() or requests_of_caller():
        return False
    connections = [each for each in units_of_caller() if isinstance(each, BaseConnection)]
    return not any(not each.is_idle() and each.is_explicit() for each in connections)


def _recovering(command: C, call_next: Callable[[C], Any], recover: Callable[[C], Any]) -> Any:
    """The behaviors after the lock, such as a transaction, must run around `recover` too."""
    if (sending := _sending.get()) is None or sending[0] is not type(command):
        return recover(command)
    outer = _recover.set(recover)
    try:
        return call_next(command)
    finally:
        _recover.reset(outer)
