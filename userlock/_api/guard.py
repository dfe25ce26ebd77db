"""The decorator: it runs each call of a handler in a hold of the call's users."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Protocol, TypeAlias

from .._errors import LockBusy, LockUnavailable, LockUsageError
from .._events import Event
from .._handlers.call import Call
from .._handlers.markers import ATTRIBUTE, UNMARKED, Marker, marker_of
from .._handlers.parameters import Parameters
from .._handlers.rule import Rule
from .._leases.ownership import PortableHoldings, owned, requests_of_caller
from .._leases.requests import Request
from .._sql.database import BaseDatabase
from .._sql.identities import Identities
from .._sql.run import NEEDS_DATABASE, call_once, start_run
from .._sql.unlocked import UnlockedWrites
from .._user import MAX_NAME_LENGTH
from .generators import GeneratorFunction, locked_from_now, locked_when_iterated
from .hold import Hold
from .refusals import answer_refusal
from .registered import refuse_if_registered

Handler: TypeAlias = Callable[..., Any]

_CONTEXT_MANAGERS = (AbstractContextManager, AbstractAsyncContextManager)


class _Locks(Protocol):
    """What a guard needs of its `UserLock`."""

    _database: BaseDatabase | None
    _identities: Identities

    def _emit(self, event: Event) -> None: ...

    def _hold_for(self, call: Call, user: Callable[[], object] | str) -> Hold[Any] | None: ...


def guarded(
    handler: Any,
    locks: _Locks,
    user: Handler | str | None,
    own: Marker,
    on_refusal: Handler | None,
) -> Any:
    """Wrap `handler`. `own` has the guard's options, and a marker's win over them."""
    refuse_if_registered(handler)
    if isinstance(handler, staticmethod | classmethod):
        return type(handler)(guarded(handler.__func__, locks, user, own, on_refusal))
    return _Guard(handler, locks, user, own, on_refusal).wrap()


def label_from(qualified_name: str) -> str:
    return qualified_name.rpartition("<locals>.")[2][:MAX_NAME_LENGTH]


def name_of(handler: Handler) -> str:
    named = handler.func if isinstance(handler, functools.partial) else handler
    return label_from(getattr(named, "__qualname__", type(named).__qualname__))


class _Guard:
    def __init__(
        self,
        handler: Handler,
        locks: _Locks,
        user: Handler | str | None,
        own: Marker,
        on_refusal: Handler | None,
    ) -> None:
        if not callable(handler) or inspect.isclass(handler):
            raise LockUsageError(
                f"guard wraps a function, not {handler!r}; name the user with guard(user=...)"
            )
        self._handler = handler
        self._locks = locks
        self._user = user
        self._own = own
        self._on_refusal = on_refusal
        self._label = name_of(handler)
        self._parameters = Parameters(handler)

        for body in (handler, type(handler).__call__):
            if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
                raise self._is_async()
        inner = inspect.unwrap(handler)
        # A decorator, such as @contextmanager, may have wrapped a generator function.
        self._hides_generator = any(
            test(inner) for test in (inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        )
        if on_refusal is not None and self._hides_generator:
            raise LockUsageError(
                f"{self._label!r} takes its lock when it is iterated, which is too late for "
                "on_refusal to give its result"
            )
        self._adopt(marker_of(handler))

    def wrap(self) -> Handler:
        wrapper = self._new_wrapper()
        functools.update_wrapper(wrapper, self._handler)
        if self._marker is not UNMARKED:
            setattr(wrapper, ATTRIBUTE, self._marker)
        # Not the wrapper itself: in a cycle, a guard that is made for each request would linger.
        self._attributes = vars(wrapper)
        return wrapper

    def _adopt(self, marker: Marker) -> None:
        """Make the rule for the guard's options and this marker, and check it."""
        rule = Rule(self._label, self._own, marker)
        rule._is_guard, rule._parameters = True, self._parameters
        if rule._once and rule._once._key is None and rule._once is marker.once:
            rule._once = self._own.once  # a Once without a key is for an adapter's header
        if self._user is None and not marker.read_only:
            raise LockUsageError(
                f"nothing says whose lock {self._label!r} takes: "
                "pass user= to guard, or identify= to UserLock"
            )
        sources: list[object] = [self._user, *rule._also]
        if once := rule._once:
            if self._locks._database is None:
                raise LockUsageError(NEEDS_DATABASE)
            if once._key is None:
                raise LockUsageError(f"the Once of {self._label!r} needs a key")
            sources += [once._key, once._payload]
            if not rule._has_own_label:
                self._locks._identities.add_guard(self._label, self._handler)
        for name in [each for each in sources if isinstance(each, str)]:
            if name not in self._parameters.single:
                described = f"{self._label}{self._parameters.signature}"
                raise LockUsageError(f"{name!r} is not a single parameter of {described}")
        self._rule, self._marker = rule, marker

    def _new_wrapper(self) -> Handler:
        handler, on_refusal = self._handler, self._on_refusal

        def call_generator(*args: Any, **kwargs: Any) -> Any:
            call, hold = self._plan(args, kwargs)
            if hold is None:
                return handler(*args, **kwargs)
            return locked_when_iterated(hold, lambda: self._run(call, hold))

        def call_function(*args: Any, **kwargs: Any) -> Any:
            call, hold = self._plan(args, kwargs)
            if hold is None:
                return self._run_unlocked(call)
            has_started = False
            try:
                with hold:
                    has_started = True
                    return self._cover(self._run(call, hold), hold)
            except (LockBusy, LockUnavailable) as refusal:
                # If this handler or one around it is half done, "try again" would be wrong.
                if on_refusal is None or has_started or owned():
                    raise
                return answer_refusal(refusal, lambda error: on_refusal(error, *args, **kwargs))

        if inspect.isgeneratorfunction(handler):
            wrapper = GeneratorFunction(handler)
            wrapper.call = call_generator
            return wrapper
        return call_function

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Hold[Any] | None]:
        # The marker is read on each call, since it may stand above the guard.
        if (marker := self._attributes.get(ATTRIBUTE, UNMARKED)) is not self._marker:
            self._adopt(marker)
        call = Call(self._rule, args, kwargs)
        user = "" if self._user is None else self._user  # a read-only handler needs none
        source = user if isinstance(user, str) else functools.partial(call.read, user)
        return call, self._locks._hold_for(call, source)

    def _run(self, call: Call, hold: Hold[Any]) -> Any:
        run = start_run(
            self._locks._database, self._locks._identities, hold.leases_in_order(), call
        )
        return call_once(run, functools.partial(call.read, self._handler), call.read)

    def _cover(self, result: object, hold: Hold[Any]) -> object:
        """Some results are work that has yet to run. Keep that under the lock, or refuse it."""
        if isinstance(result, GeneratorType):
            if self._hides_generator and self._rule._once is None:
                return locked_when_iterated(hold.again(), lambda: result)
            # The handler may have read what its generator writes, so there can be no gap.
            return locked_from_now(hold.again(), result)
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

    def _run_unlocked(self, call: Call) -> Any:
        """A read-only handler's writes are reported, unless they are part of another request."""
        if owned() or requests_of_caller():
            return call.read(self._handler)
        request = Request(is_new=False, on_user=None)
        request.watch = watch = UnlockedWrites(call.rule._label, self._locks._emit)
        try:
            return PortableHoldings(request).run(call.read, self._handler)
        finally:
            watch.report()

    def _is_async(self) -> LockUsageError:
        return LockUsageError(
            f"{self._label!r} is async, and userlock guards blocking and gevent handlers only"
        )
