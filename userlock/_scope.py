"""How much of a user a hold takes, and the rule for when two holds conflict."""

from typing import NamedTuple


class Scope(NamedTuple):
    resources: frozenset[str] | None = None  # None is the whole user
    shared: bool = False

    def conflicts_with(self, other: "Scope") -> bool:
        if self.shared and other.shared:
            return False
        if self.resources is None or other.resources is None:
            return True
        return not self.resources.isdisjoint(other.resources)

    def covers(self, other: "Scope") -> bool:
        """Whether a holder of this scope already has all that `other` asks for."""
        if self.shared and not other.shared:
            return False
        if self.resources is None:
            return True
        return other.resources is not None and other.resources <= self.resources

    def __str__(self) -> str:
        part = "the whole user" if self.resources is None else repr(sorted(self.resources))
        return f"{part} ({'shared' if self.shared else 'exclusive'})"


WHOLE_USER = Scope()
