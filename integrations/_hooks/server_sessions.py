"""A web session that is kept on the server: when it is read again, and when it may be saved.

Each request saves the whole session. So one that saves without the lock would put back what it had
read, over the changes of the request that has the lock.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from userlock.adapter import UnitOfWork

from .snapshots import is_unchanged, snapshot_of


class ServerSession(UnitOfWork, ABC):
    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__()
        self._stored = _snapshot(data)
        self._is_refused = False
        self._has_met_lock = False  # other requests of its user may change it meanwhile
        self.is_over = False
        self.use()

    @abstractmethod
    def data(self) -> dict[str, Any] | None:
        """The session's own dictionary, or None if it has been dropped."""

    @abstractmethod
    def load(self) -> Mapping[str, Any] | None:
        """What the store has now, or None if the session can't be read again."""

    def is_idle(self) -> bool:
        return self.is_over

    def has_changes(self) -> bool:
        data = None if self.is_over or self._is_refused else self.data()
        return data is not None and (
            data.keys() != self._stored.keys() or bool(self._changed(data))
        )

    def refresh(self) -> None:
        self._is_refused, self._has_met_lock = False, True
        if self.is_over or (data := self.data()) is None or (fresh := self.load()) is None:
            return
        changed = {key: data[key] for key in self._changed(data)}
        deleted = self._stored.keys() - data.keys()
        self._stored = _snapshot(fresh)
        # The base class's methods, as a framework's own would mark the session as modified.
        dict.clear(data)
        dict.update(
            data, {key: each for key, each in fresh.items() if key not in deleted} | changed
        )

    def note_unlocked(self, *, is_refused: bool) -> None:
        self._is_refused, self._has_met_lock = is_refused, True

    def prepare_to_save(self) -> bool:
        """Whether the framework may save it."""
        if self._is_refused:
            return False
        if not self._has_met_lock or self.is_covered():
            return True
        if has_changes := self.has_changes():
            self.refresh()  # so that only its own changes are written
        return has_changes

    def note_saved(self) -> None:
        self._stored = _snapshot(self.data() or {})
        self.end()

    def _changed(self, data: Mapping[str, Any]) -> list[str]:
        return [
            key for key, each in data.items() if not is_unchanged(each, self._stored.get(key, ()))
        ]


def _snapshot(data: Mapping[str, Any]) -> dict[str, object]:
    return {key: snapshot_of(each) for key, each in data.items()}
