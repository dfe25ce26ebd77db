"""A web session that is kept on the server: when it is read again, and when it may be saved.

Each request saves the whole session. So one that saves without the lock would put back what it had
read, over the changes of the request that has the lock.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from userlock.adapter import UnitOfWork

from .snapshots import is_unchanged, merged, snapshot_of


class LockState(UnitOfWork):
    """What has come of a request's lock so far."""

    def __init__(self) -> None:
        super().__init__()
        self.is_refused = False
        self.has_met_lock = False  # so other requests of its user may change the session meanwhile
        self.is_over = False
        self.use()

    def is_idle(self) -> bool:
        return self.is_over

    def refresh(self) -> None:
        self.is_refused, self.has_met_lock = False, True

    def note_unlocked(self, *, is_refused: bool) -> None:
        self.is_refused, self.has_met_lock = is_refused, True

    def finish(self) -> None:
        self.is_over = True
        self.end()


class ServerSession(LockState, ABC):
    """`so_far` is its request's, for a session that is loaded only when it is first used."""

    def __init__(self, data: Mapping[str, Any], so_far: LockState | None = None) -> None:
        super().__init__()
        self._stored = _snapshot(data)
        if so_far is not None:
            self.is_refused, self.has_met_lock = so_far.is_refused, so_far.has_met_lock

    @abstractmethod
    def data(self) -> dict[str, Any] | None:
        """The session's own dictionary, or None if it has been dropped."""

    @abstractmethod
    def load(self) -> Mapping[str, Any] | None:
        """What the store has now, or None if the session can't be read again."""

    def is_saved_soon(self) -> bool:
        """False if its request lasts as long as a connection, and so must keep no user."""
        return True

    def has_changes(self) -> bool:
        return self.is_saved_soon() and self._is_changed()

    def refresh(self) -> None:
        super().refresh()
        if self.is_over or (data := self.data()) is None or (fresh := self.load()) is None:
            return
        values, snapshots = {key: data[key] for key in self._changed(data)}, _snapshot(fresh)
        for key, each in fresh.items():
            if key in data and key in self._stored:
                values[key], snapshots[key] = merged(data[key], self._stored[key], each)
            elif key not in self._stored:  # else the request has deleted it
                values.setdefault(key, each)
        self._stored = snapshots
        # The base class's methods, as a framework's own would mark the session as modified.
        dict.clear(data)
        dict.update(data, values)

    def prepare_to_save(self) -> bool:
        """Whether the framework may save it."""
        if self.is_refused:
            return False
        if not self.has_met_lock or self.is_covered():
            return True
        if has_changes := self._is_changed():
            self.refresh()  # so that only its own changes are written
        return has_changes

    def note_saved(self) -> None:
        self._stored = _snapshot(self.data() or {})
        self.end()

    def _is_changed(self) -> bool:
        data = None if self.is_over or self.is_refused else self.data()
        return data is not None and (
            data.keys() != self._stored.keys() or bool(self._changed(data))
        )

    def _changed(self, data: Mapping[str, Any]) -> list[str]:
        return [
            key for key, each in data.items() if not is_unchanged(each, self._stored.get(key, ()))
        ]


def _snapshot(data: Mapping[str, Any]) -> dict[str, object]:
    return {key: snapshot_of(each, is_loaded=True) for key, each in data.items()}
