"""Guarded generators: the lock goes with the generator, not with whoever iterates it."""

import functools
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, TypeAlias

from .._leases.ownership import PortableHoldings, with_holdings

AnyGenerator: TypeAlias = Generator[Any, Any, Any]


def locked_when_iterated(
    hold: AbstractContextManager[object], make: Callable[[], AnyGenerator]
) -> AnyGenerator:
    # The handler's generator is made last. The garbage collector mostly finalizes a cycle oldest
    # first, and the handler's clean-up should run inside its wrappers.
    def inside() -> AnyGenerator:
        with hold:
            return (yield from make())

    return with_holdings(inside, PortableHoldings())


def locked_from_now(hold: AbstractContextManager[object], generator: AnyGenerator) -> AnyGenerator:
    def inside() -> AnyGenerator:
        with hold:
            yield
            return (yield from generator)

    started = with_holdings(inside, PortableHoldings())
    next(started)
    return started


class GeneratorFunction(functools.partial[Any]):
    """Finds its user when called, not when first iterated: by then the request may be gone.

    A real generator function runs nothing when called. `inspect` sees through a partial, so
    frameworks still take this for one.
    """

    __slots__ = ("call",)  # not in __dict__, which an outer decorator would copy
    call: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return vars(self)["__qualname__"]  # pickled by name, like a function
