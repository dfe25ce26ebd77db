"""The decorator: finding a call's users, and running it in their block."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeAlias

from .._errors import LockUsageError
from .._user import MAX_NAME_LENGTH
from .block import Block
from .generators import GeneratorFunction, locked_from_now, locked_when_iterated
from .markers import ATTRIBUTE, UNMARKED, Marker, marker_of
from .planner import Planner
from .rule import Rule
from .run import NEEDS_DATABASE, call_once, start_run

Handler: TypeAlias = Callable[..., Any]

_CONTEXT_MANAGERS = (AbstractContextManager, AbstractAsyncContextManager)


def guarded(handler: Any, planner: Planner, user: Handler | str | None, own: Marker) -> Any:
    """Wrap `handler`. `own` has the guard's options, and a marker's win over them."""
    if isinstance(handler, staticmethod | classmethod):
        return type(handler)(guarded(handler.__func__, planner, user, own))
    return _Guard(handler, planner, user, own).wrapper


def label_from(qualified_name: str) -> str:
    return qualified_name.rpartition("<locals>.")[2][:MAX_NAME_LENGTH]


def name_of(handler: Handler) -> str:
    named = handler.func if isinstance(handler, functools.partial) else handler
    return label_from(getattr(named, "__qualname__", type(named).__qualname__))


class _GuardRule(Rule):
    """A guard sees its handler's real call, so it is stricter than an adapter."""

    __slots__ = ("_read", "marker")

    _asks_also_if_anonymous = True  # a call without a user fails if also= names anybody

    def __init__(self, label: str, own: Marker, marker: Marker, read: Handler) -> None:
        super().__init__(label, own, marker)
        if self._once and self._once._key is None and self._once is marker.once:
            self._once = own.once  # a Once without a key is for an adapter's header
        self.marker = marker
        self._read = read

    def _argument(
        self,
        name: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        may_be_none: bool = False,
    ) -> object:
        if (argument := self._read(name, args, kwargs)) is None and not may_be_none:
            raise LockUsageError(
                f"{self._options['label']!r} was called with {name}=None, which names no user; "
                "to allow anonymous calls, give guard a callable as user="
            )
        return argument

    def _as_user(self, argument: object) -> object:
        return argument


class _Guard:
    def __init__(
        self, handler: Handler, planner: Planner, user: Handler | str | None, own: Marker
    ) -> None:
        if not callable(handler) or inspect.isclass(handler):
            raise LockUsageError(
                f"guard wraps a function, not {handler!r}; name the user with guard(user=...)"
            )
        self._handler = handler
        self._planner = planner
        self._user = user
        self._own = own
        self._label = name_of(handler)

        for body in (handler, type(handler).__call__):
            if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
                raise self._is_async()
        inner = inspect.unwrap(handler)
        # A decorator, such as @contextmanager, may have wrapped a generator function.
        self._hides_generator = any(
            test(inner) for test in (inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        )
        marker = marker_of(handler)
        if user is None and not marker.read_only:
            raise LockUsageError(
                f"nothing says whose lock {self._label!r} takes: "
                "pass user= to guard, or identify= to UserLock"
            )
        self._rule = self._rule_with(marker)
        sources = [user, *own.also, *marker.also]
        if once := self._rule._once:
            if planner.database is None:
                raise LockUsageError(NEEDS_DATABASE)
            if once._key is None:
                raise LockUsageError(f"the Once of {self._label!r} needs a key")
            sources += [once._key, once._payload]
            if "label" not in {**own.options, **marker.options}:
                self._refuse_second_owner_of_label()
        for source in sources:
            if isinstance(source, str):
                self._check_parameter(source)

        self.wrapper = self._new_wrapper()
        functools.update_wrapper(self.wrapper, handler)
        if marker is not UNMARKED:
            setattr(self.wrapper, ATTRIBUTE, marker)

    def _new_wrapper(self) -> Handler:
        handler = self._handler

        def call_generator(*args: Any, **kwargs: Any) -> Any:
            block = self._plan(args, kwargs)
            make = functools.partial(handler, *args, **kwargs)
            if block is None:
                return make()
            return locked_when_iterated(block, lambda: self._once(block, make, args, kwargs))

        def call(*args: Any, **kwargs: Any) -> Any:
            block = self._plan(args, kwargs)
            if block is None:
                return handler(*args, **kwargs)
            with block:
                if self._rule._once is None:
                    return self._cover(handler(*args, **kwargs), block)
                make = functools.partial(handler, *args, **kwargs)
                return self._cover(self._once(block, make, args, kwargs), block)

        if inspect.isgeneratorfunction(handler):
            wrapper = GeneratorFunction(handler)
            wrapper.call = call_generator
            return wrapper
        return call

    def _once(self, block: Block[Any], call: Handler, args: Any, kwargs: Any) -> Any:
        database, leases = self._planner.database, block.leases_in_order()
        run = start_run(database, leases, self._rule, args, kwargs, guarded=self._handler)
        return call_once(run, call, lambda recover: recover(*args, **kwargs))

    def _cover(self, result: object, block: Block[Any]) -> object:
        """Some results are work that has yet to run. Keep that under the lock, or refuse it."""
        if isinstance(result, GeneratorType):
            if self._hides_generator and self._rule._once is None:
                return locked_when_iterated(block.again(), lambda: result)
            # The handler may have read what its generator writes, so there can be no gap.
            return locked_from_now(block.again(), result)
        if isinstance(result, CoroutineType):
            result.close()
        if isinstance(result, CoroutineType | AsyncGeneratorType):
            raise self._is_async()
        if self._hides_generator and isinstance(result, _CONTEXT_MANAGERS):
            raise LockUsageError(
                f"{self._label!r} gives a context manager, whose body guard can't cover; "
                "use hold() inside it"
            )
        return result

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block[Any] | None:
        # Read on each call, since a marker may stand above the guard.
        if (marker := marker_of(self.wrapper)) is not self._rule.marker:
            self._rule = self._rule_with(marker)
        user = "" if self._user is None else self._user  # a read-only handler needs none
        source = user if isinstance(user, str) else functools.partial(user, *args, **kwargs)
        return self._planner.plan(self._rule, source, args, kwargs)

    def _rule_with(self, marker: Marker) -> _GuardRule:
        return _GuardRule(self._label, self._own, marker, self._argument)

    def _argument(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        self._check_parameter(name)
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments[name]

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._handler)

    def _check_parameter(self, name: str) -> None:
        parameter = self._signature.parameters.get(name)
        if parameter is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise LockUsageError(
                f"{name!r} is not a single parameter of {self._label}{self._signature}"
            )

    def _refuse_second_owner_of_label(self) -> None:
        """A key belongs to a label, so a namesake in another module would share its answers."""
        module = getattr(self._handler, "__module__", "")
        if (other := self._planner.modules_by_label.setdefault(self._label, module)) != module:
            raise LockUsageError(
                f"{self._label!r} has once= in both {other} and {module}; give each a label="
            )

    def _is_async(self) -> LockUsageError:
        return LockUsageError(
            f"{self._label!r} is async, and userlock guards blocking and gevent handlers only"
        )
