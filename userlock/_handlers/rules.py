"""`rules=`: markers for the handlers that a team does not own, chosen by their names."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from .._errors import LockUsageError
from .markers import UNMARKED, marker_of


class Rules:
    """An adapter's `rules=`, which mark handlers by their names.

    `given` maps a glob over the names that the audit prints to `read_only` or `locking(...)`. A
    glob for GET also matches HEAD. Anything else raises `LockUsageError`.
    """

    def __init__(self, given: Mapping[str, Callable[[Any], Any]] | None = None) -> None:
        if not isinstance(given, Mapping | None):
            raise LockUsageError(
                f"rules must be a dict such as {{'GET *': read_only}}, not {given!r}"
            )
        self._rules = [
            (glob, _normal(glob), _marked(glob, by)) for glob, by in (given or {}).items()
        ]

    def marked(self, name: str) -> list[object]:
        """Return a list with the marker of the first rule that matches `name`, or an empty list.

        Put it first among a `Rule`'s `marked` arguments, so that the handler's own marker wins.
        """
        for _, glob, marked in self._rules:
            if _matches(glob, name):
                return [marked]
        return []

    def unmatched(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Return an audit's lines for the rules that apply to none of these names.

        Each is the rule's glob and a reason: an "unmatched rule" matches no name, and a "shadowed
        rule" matches only names that earlier rules have matched.
        """
        names, lines = list(names), []
        taken: set[str] = set()
        for given, glob, _ in self._rules:
            matched = {name for name in names if _matches(glob, name)}
            if matched <= taken:
                lines.append((given, "shadowed rule" if matched else "unmatched rule"))
            taken |= matched
        return lines

    def __len__(self) -> int:
        return len(self._rules)


def _matches(glob: str, name: str) -> bool:
    # A route may hold brackets, which a glob would take for a set of characters.
    names = [name, f"GET{name[4:]}"] if name.startswith("HEAD ") else [name]
    return any(fnmatchcase(each, glob.replace("[", "[[]")) for each in names)


def _normal(glob: object) -> str:
    if not isinstance(glob, str):
        raise LockUsageError(f"a rule's key must be a glob such as 'GET *', not {glob!r}")
    return re.sub(r"^(\w+) +", lambda method: f"{method[1].upper()} ", glob.strip())


def _marked(glob: object, decorator: Any) -> object:
    def stand_in() -> None: ...

    try:
        is_marked = decorator(stand_in) is stand_in and marker_of(stand_in) is not UNMARKED
    except TypeError:
        is_marked = False
    if not is_marked:
        raise LockUsageError(
            f"the rule {glob!r} must be read_only or locking(...), not {decorator!r}"
        )
    return stand_in
