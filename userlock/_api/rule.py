"""What the markers say about one handler, and how its users are read from a call."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import LockUsageError
from .._once import Once
from .._user import MAX_NAME_LENGTH
from .markers import UNMARKED, Also, marker_of


class Rule:
    """How one handler is locked, as its `@read_only` and `@locking` markers say.

    `label` names the handler in errors and events, unless a marker does. `marked` is whatever may
    carry markers, from the general to the particular: a view's class, say, and then its method. The
    last one is the handler, and a later marker wins over an earlier. With `read_only`, no lock is
    taken whatever the markers say.
    """

    __slots__ = ("_also", "_handler", "_key_scope", "_once", "_options", "_read_only")

    # An adapter's `also=` may need a logged-in user, so it is not asked about an anonymous request.
    _asks_also_if_anonymous = False

    def __init__(self, label: str, *marked: object, read_only: bool = False) -> None:
        self._handler: Any = marked[-1] if marked else None
        self._options: dict[str, Any] = {"label": label[:MAX_NAME_LENGTH]}
        self._also: list[Also] = []
        self._key_scope: list[str] = []  # tells apart handlers whose labels may be the same
        self._once: Once | None = None
        self._read_only = False
        for marker in map(marker_of, marked):
            if marker is not UNMARKED:
                self._read_only = marker.read_only
                self._options.update(marker.options)
                self._once = marker.once or self._once
                self._also += [each for each in marker.also if each not in self._also]
        for kind in [each for each in marked if isinstance(each, type)]:
            # Unlike the other markers, these only add safety, and a subclass would miss them.
            for inherited in map(marker_of, kind.__mro__[1:]):
                self._also += [each for each in inherited.also if each not in self._also]
                self._once = self._once or inherited.once
        self._read_only |= read_only

    @property
    def kind(self) -> str:
        """The word for an audit: "locked", "scoped" (some resources, or shared) or "read-only"."""
        if self._read_only:
            return "read-only"
        is_scoped = self._options.get("resources") or self._options.get("shared")
        return "scoped" if is_scoped else "locked"

    def _argument(
        self,
        name: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        may_be_none: bool = False,
    ) -> object:
        """The value of the handler's parameter that `user=`, `also=` or `once=` names."""
        if name in kwargs:
            return kwargs[name]
        signature = inspect.signature(self._handler)
        bound = signature.bind_partial(*args)
        bound.apply_defaults()
        if bound.arguments.get(name) is None and not (may_be_none and name in signature.parameters):
            label = self._options["label"]
            raise LockUsageError(f"{label!r} was called without a value for {name!r}")
        return bound.arguments.get(name)

    def _as_user(self, argument: object) -> object:
        """A (region, id) pair reaches a job as a list, by way of JSON."""
        return tuple(argument) if isinstance(argument, list) else argument
