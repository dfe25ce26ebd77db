"""What the markers say about one handler."""

from typing import Any

from .._once import Once
from .._user import MAX_NAME_LENGTH
from .markers import UNMARKED, Also, marker_of
from .parameters import Parameters


class Rule:
    """How one handler is locked, as its `@read_only` and `@locking` markers say.

    `label` names the handler in errors and events, unless a marker does. `marked` is whatever may
    carry markers, from the general to the particular: a view's class, say, and then its method. The
    last one is the handler, and a later marker wins over an earlier. With `read_only`, no lock is
    taken whatever the markers say.
    """

    __slots__ = (
        "_also", "_has_own_label", "_is_guard", "_key_scope", "_marked", "_once", "_options",
        "_parameters", "_read_only",
    )  # fmt: skip

    def __init__(self, label: str, *marked: object, read_only: bool = False) -> None:
        self._marked = marked
        self._parameters = Parameters(marked[-1] if marked else None)
        self._options: dict[str, Any] = {}
        self._also: list[Also] = []
        self._key_scope: list[str] = []  # tells apart handlers whose labels may be the same
        self._once: Once | None = None
        self._read_only = False
        self._is_guard = False  # a guard sees its handler's real call, so it can be stricter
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
        self._has_own_label = "label" in self._options
        self._options.setdefault("label", label[:MAX_NAME_LENGTH])

    @property
    def kind(self) -> str:
        """The word for an audit: "locked", "scoped" (some resources, or shared) or "read-only"."""
        if self._read_only:
            return "read-only"
        is_scoped = self._options.get("resources") or self._options.get("shared")
        return "scoped" if is_scoped else "locked"

    @property
    def reads_arguments(self) -> bool:
        """Whether it has an `also=` or a `once=`, which need the handler's arguments."""
        return bool(self._also or self._once)

    @property
    def _label(self) -> str:
        label: str = self._options["label"]
        return label
