"""Keeps the number of a metric's series within bounds."""

_MOST_LABELS = 500


class BoundedLabels:
    """A label that somebody builds from an id would otherwise make series without end."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, label: str) -> str:
        if len(self._seen) < _MOST_LABELS:
            self._seen.add(label)
        # A lone surrogate would fail every export.
        return label.encode(errors="replace").decode() if label in self._seen else "other"
