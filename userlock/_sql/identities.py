"""Tells apart the handlers that have one label, so that none gets another's answer.

A receipt's id has only the label, so that it survives a handler's move to another module, and so
that the release 0.2 finds it. Its details name the handler. Another name counts as another handler
only if that handler is known to exist here.
"""

import functools
import inspect
import sys
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._errors import LockUsageError
from .._handlers.call import Call
from .._runtime.native import caller
from .._values.arguments import digest_of_argument
from .versions import row_id

MOST_REMEMBERED = 10_000


class Identity(NamedTuple):
    names: list[str]  # of its class, if it has one, and of its function
    variant: str  # tells apart what one factory has made


class _Made(NamedTuple):
    handler: weakref.ref[Any]
    maker_id: int
    number: int


class Identities:
    """Those of one `UserLock`'s handlers."""

    def __init__(self) -> None:
        self._modules_by_label: dict[str, str] = {}
        self._seen: OrderedDict[Hashable, None] = OrderedDict()  # names, also with their variants
        self._variants: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._made: OrderedDict[str, list[_Made]] = OrderedDict()  # by name and values

    def add_guard(self, label: str, handler: Any) -> None:
        module = getattr(handler, "__module__", "")
        if (other := self._modules_by_label.setdefault(label, module)) != module:
            raise LockUsageError(
                f"{label!r} has once= in both {other} and {module}; give each a label="
            )
        self._see(_name_of(handler))
        with suppress(TypeError):  # it can't be hashed, or referred to weakly
            if handler not in self._variants:
                self._variants[handler] = variant = self._new_variant(handler)
                self._see((_name_of(handler), variant))

    def of(self, call: Call) -> Identity:
        """It has no names if its handler was given a label, as such handlers share on purpose."""
        rule, handler = call.rule, call.rule._parameters.handler
        if rule._has_own_label:
            return Identity([], "")
        classes = [each for each in rule._marked if isinstance(each, type)]
        owner = getattr(handler, "__self__", None) if inspect.ismethod(handler) else None
        if rule._is_guard and (owner := call.owner if owner is None else owner) is not None:
            classes = [owner if isinstance(owner, type) else type(owner)]
        names = [_name_of(each) for each in (*classes, handler)]
        variant = ""
        if rule._is_guard:
            with suppress(TypeError):
                variant = self._variants.get(handler, "")
            variant += "".join([self._number_of(each) for each in classes])
        for each in (*names, (names[-1], variant)):
            self._see(each)
        return Identity(names, variant)

    def is_another(self, stored: Sequence[str], own: Identity) -> bool:
        others = [name for name in stored if name not in own.names] if own.names else []
        return True in [name in self._seen or _exists(name) for name in others]

    def is_namesake(self, stored: Identity, own: Identity) -> bool:
        """Whether one factory made both. Nothing tells them apart in the same way everywhere."""
        if not own.names or stored.names != own.names or stored.variant == own.variant:
            return False
        return (stored.names[-1], stored.variant) in self._seen

    def _see(self, what: Hashable) -> None:
        self._seen.pop(what, None)
        self._seen[what] = None
        if len(self._seen) > MOST_REMEMBERED:
            self._seen.popitem(last=False)

    def _new_variant(self, handler: Any) -> str:
        """From the constants that it was made with, and its number among those that look alike.

        Only those count that the same thread made and that still exist. A guard that is made anew
        inside each request is then the same handler each time.
        """
        values = _made_with(handler)
        digest = row_id(_name_of(handler), *map(_described, values))[:16]
        alive = [each for each in self._made.pop(digest, ()) if each.handler() is not None]
        alike = [each for each in alive if each.maker_id == id(caller())]
        same = [each.number for each in alike if _is_made_alike(each.handler(), handler)]
        number = same[0] if same else max([each.number + 1 for each in alike], default=0)
        self._made[digest] = [*alive, _Made(weakref.ref(handler), id(caller()), number)]
        if len(self._made) > MOST_REMEMBERED:
            self._made.popitem(last=False)
        return f"{digest}.{number}"

    def _number_of(self, kind: type) -> str:
        """A factory's classes have one name, and are numbered in the order of their definition."""
        if kind not in self._variants:
            bases = kind.__mro__[1:-1]
            siblings: list[type] = type.__subclasses__(bases[0]) if bases else []
            namesakes = [each for each in siblings if _name_of(each) == _name_of(kind)]
            ancestry = row_id(*map(_name_of, bases))[:8] if "<locals>" in _name_of(kind) else ""
            self._variants[kind] = f".{ancestry}{namesakes.index(kind) if kind in namesakes else 0}"
            for relative in _local_classes_under(bases):  # which no name would lead to
                self._see(_name_of(relative))
        return self._variants[kind]


def _local_classes_under(bases: Sequence[type]) -> list[type]:
    found, unvisited = set[type](), [*bases]
    while unvisited:
        new: set[type] = {*type.__subclasses__(unvisited.pop())} - found
        found |= new
        unvisited += new
    return [each for each in found if "<locals>" in each.__qualname__]


def _function_of(handler: Any) -> Any:
    while isinstance(handler := inspect.unwrap(handler), functools.partial):
        handler = handler.func
    return getattr(handler, "__func__", handler)


def _name_of(handler: Any) -> str:
    named = handler if isinstance(handler, type) else _function_of(handler)
    named = named if hasattr(named, "__qualname__") else type(named)
    return f"{named.__module__}:{named.__qualname__}"


def _exists(name: str) -> bool:
    """A name that a module has only imported is what a move leaves behind, and does not count."""
    module, _, path = name.partition(":")
    found = None if module == "__main__" else sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found is not None and getattr(found, "__module__", None) == module


def _made_with(handler: Any) -> list[object]:
    """The values that it, and each decorator or `partial` around it, was made with."""
    values: list[object] = []
    layers = [handler]
    for layer in layers:
        function = getattr(layer, "__func__", layer)
        values += getattr(function, "__defaults__", None) or ()
        values += (getattr(function, "__kwdefaults__", None) or {}).values()
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # it is empty
                values.append(cell.cell_contents)
        if isinstance(layer, functools.partial):
            values += [*layer.args, *layer.keywords.values()]
            layers.append(layer.func)
        elif inspect.ismethod(layer) or not inspect.isroutine(layer):
            values.append(getattr(layer, "__self__", layer))
        if hasattr(layer, "__wrapped__") and layer.__wrapped__ not in layers:
            layers.append(layer.__wrapped__)
    return [each for each in values if True not in [each is inner for inner in layers[1:]]]


def _described(value: object) -> str:
    if isinstance(value, type) or inspect.isfunction(value):
        return _name_of(value)
    is_constant = type(value).__hash__ is not None
    return (is_constant and digest_of_argument(value)) or _name_of(type(value))


def _is_made_alike(first: Any, second: Any) -> bool:
    codes = [getattr(_function_of(each), "__code__", None) for each in (first, second)]
    pairs = zip(_made_with(first), _made_with(second), strict=False)
    is_alike = [a is b or (digest_of_argument(a) or 0) == digest_of_argument(b) for a, b in pairs]
    return codes[0] is codes[1] and False not in is_alike
