"""Finds an argument by its parameter's name, however the handler was called."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any

MISSING = Parameter.empty

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Parameters:
    """One handler's. Its signature is read once, and only if a parameter is asked for."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.handler)

    @cached_property
    def single(self) -> dict[str, tuple[int, Parameter]]:
        """Each parameter but `*args` and `**kwargs`, with its position."""
        numbered = enumerate(self.signature.parameters.values())
        return {each.name: (at, each) for at, each in numbered if each.kind not in _VARIADIC}

    @cached_property
    def is_method(self) -> bool:
        """Whether its first parameter is `self` or `cls`, as no class was there to bind it yet."""
        return next(iter(self.signature.parameters), None) in ("self", "cls")

    def value_of(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The argument, or else the parameter's default, or else MISSING."""
        if name not in self.single:
            return kwargs.get(name, MISSING)
        position, parameter = self.single[name]
        if name in kwargs and parameter.kind is not Parameter.POSITIONAL_ONLY:
            return kwargs[name]
        if position < len(args) and parameter.kind is not Parameter.KEYWORD_ONLY:
            return args[position]
        return parameter.default
