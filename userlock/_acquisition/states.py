"""The states of an acquisition, and every way from one to another."""

from enum import StrEnum, auto


class State(StrEnum):
    WAITING = auto()
    """The request is asking the store, or sleeps until the next try."""
    FAILING_OPEN = auto()
    """The store is down. The request may run once no hold of this process is in its way."""
    CANCELLED = auto()
    """Another thread ended the hold during the wait. The request's own thread has yet to notice."""
    HELD = auto()
    """The hold runs under the lock."""
    DEGRADED = auto()
    """The hold runs without the lock, having failed open."""
    UNLOCKED = auto()
    """The hold runs without the lock, as the mode is OFF, or is OBSERVE and the user was busy."""
    LOST = auto()
    """The hold still runs, and another request may be running too."""
    RELEASING = auto()
    """The hold is over or will never run, and the process has yet to clean up."""
    RELEASED = auto()
    """The store has answered the release, or that is left to the releaser's backlog."""


class Step(StrEnum):
    FAIL_OPEN = auto()
    STOP_FAILING_OPEN = auto()
    ENTER = auto()
    SKIP = auto()
    GIVE_UP = auto()
    LOSE = auto()
    END = auto()
    FIND_GONE = auto()
    FINISH = auto()


TRANSITIONS = {
    # Only the request's own thread takes these steps.
    (State.WAITING, Step.ENTER): State.HELD,
    (State.WAITING, Step.FAIL_OPEN): State.FAILING_OPEN,
    (State.FAILING_OPEN, Step.STOP_FAILING_OPEN): State.WAITING,
    (State.FAILING_OPEN, Step.ENTER): State.DEGRADED,
    (State.WAITING, Step.SKIP): State.UNLOCKED,
    (State.WAITING, Step.GIVE_UP): State.RELEASING,
    (State.FAILING_OPEN, Step.GIVE_UP): State.RELEASING,
    (State.CANCELLED, Step.GIVE_UP): State.RELEASING,
    # Any thread may take these. During the wait, END must not release: a try may be on its way.
    (State.WAITING, Step.END): State.CANCELLED,
    (State.FAILING_OPEN, Step.END): State.CANCELLED,
    (State.HELD, Step.LOSE): State.LOST,
    (State.DEGRADED, Step.LOSE): State.LOST,
    (State.UNLOCKED, Step.LOSE): State.LOST,  # another run has committed for its key
    (State.UNLOCKED, Step.END): State.RELEASING,
    (State.HELD, Step.END): State.RELEASING,
    (State.DEGRADED, Step.END): State.RELEASING,
    (State.LOST, Step.END): State.RELEASING,
    (State.RELEASING, Step.FIND_GONE): State.RELEASING,  # the lock was lost, and nobody knew
    (State.RELEASING, Step.FINISH): State.RELEASED,
    (State.RELEASED, Step.FIND_GONE): State.RELEASED,  # a commit after the hold was refused
}
"""A step that is not listed for a state does nothing. So steps are safe to repeat, and when two
threads race, the second finds that its step no longer applies."""

RUNNING = frozenset([State.HELD, State.DEGRADED, State.UNLOCKED, State.LOST])
OVER = frozenset([State.CANCELLED, State.RELEASING, State.RELEASED])
