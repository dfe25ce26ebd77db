"""The two parts that every choke point is made of, for adapting a framework of your own."""

import inspect
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from itertools import chain
from math import inf
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ._block import Block
from ._errors import LockUsageError
from ._lease import Lease
from ._lock import UserLock
from ._markers import UNMARKED, Also, listed_users, marker_of
from ._ownership import Custody, isolated
from ._runtime.watched_exit import WatchedExit
from ._user import MAX_NAME_LENGTH, UserLike

__all__ = ["Rule", "Turn"]

T = TypeVar("T")


class Rule:
    """What the markers say about one handler.

    `marked` is whatever may carry them, from the general to the particular: a view's class, say,
    and then its method. The last one is the handler, and a later marker wins over an earlier.
    """

    __slots__ = ("_also", "_handler", "_options", "_read_only")

    def __init__(self, label: str, *marked: object, read_only: bool = False) -> None:
        self._handler: Any = marked[-1] if marked else None
        self._options: dict[str, Any] = {"label": label[:MAX_NAME_LENGTH]}
        self._also: list[Also] = []
        self._read_only = False
        for marker in map(marker_of, marked):
            if marker is not UNMARKED:
                self._read_only = marker.read_only
                self._options.update(marker.options)
                self._also += [each for each in marker.also if each not in self._also]
        for kind in [each for each in marked if isinstance(each, type)]:
            # Unlike the other markers, these only add locks, and a subclass would miss them.
            inherited = [also for base in kind.__mro__[1:] for also in marker_of(base).also]
            self._also += [each for each in inherited if each not in self._also]
        self._read_only |= read_only

    @property
    def kind(self) -> str:
        """For an audit: "locked", "scoped" (some resources, or shared) or "read-only"."""
        if self._read_only:
            return "read-only"
        is_scoped = self._options.get("resources") or self._options.get("shared")
        return "scoped" if is_scoped else "locked"

    def _others(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        others: list[object] = []
        for also in self._also:
            if isinstance(also, str):
                others += map(_from_json, listed_users(self._argument(also, args, kwargs)))
            else:
                others += listed_users(also(*args, **kwargs))
        return others

    def _argument(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if name in kwargs:
            return kwargs[name]
        bound = inspect.signature(self._handler).bind_partial(*args)
        bound.apply_defaults()
        if bound.arguments.get(name) is None:
            label = self._options["label"]
            raise LockUsageError(f"{label!r} was called without a value for {name!r}")
        return bound.arguments[name]


def _from_json(user: object) -> object:
    """A (region, id) pair reaches a job as a list."""
    return tuple(user) if isinstance(user, list) else user


class Turn:
    """One request's lock, for a framework that takes it in one place and ends it in another.

    Make it where the request arrives. As a context manager it ends with its block, unless `cover`
    has passed it on. A turn that is dropped ends too. Until it is suspended or ended, a later turn
    on its thread is part of the same request, and re-enters.
    """

    def __init__(self) -> None:
        self._blocks: list[Block[Mapping[str, Lease]]] = []
        self._entered = self._passed_on = self._ended = False
        self._exit_watch: object = None
        self.leases: tuple[Lease, ...] = ()
        """One for each user taken. Empty for an anonymous or read-only request."""
        self._custody = Custody()
        self._custody.resume()

    def take(
        self,
        locks: UserLock,
        rule: Rule,
        user: Callable[[], UserLike | None] | str,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        within: float = inf,
    ) -> None:
        """Lock as `rule` says, or raise what `hold` would. `within` can shorten the wait.

        `args` and `kwargs` are the handler's, for `also=` and for a `user` that names one of them.
        Nothing more is asked about a request once it proves read-only or anonymous.
        """
        if rule._read_only:
            locks._note_read_only(rule._options["label"])
            return
        kwargs = kwargs or {}
        first = _from_json(rule._argument(user, args, kwargs)) if isinstance(user, str) else user()
        is_anonymous = first is None and not isinstance(user, str)
        users = [] if is_anonymous else [first, *rule._others(args, kwargs)]
        block = locks._plan(users, rule._options, within)
        self._blocks.append(block)  # first, so that no interrupt can come between the two
        leases = block.__enter__()
        if users:
            self.leases += tuple(leases.values())

    def cover(self, body: Iterable[T]) -> Generator[T, Any, Any]:
        """Pass the turn on to `body`, until that is finished, closed or dropped.

        The body owns the leases while it runs, and between its items nobody does.
        """

        def inside() -> Generator[Any, Any, Any]:
            try:
                try:
                    yield
                    # chain() hides close(), which `yield from` would call a second time.
                    return (yield from body if isinstance(body, Generator) else chain(body))
                finally:
                    if hasattr(body, "close"):
                        body.close()
            finally:
                self.end()

        self.suspend()
        covered = isolated(inside, self._custody)
        next(covered)  # a generator that has not started would skip its `finally`
        self._passed_on = True
        return covered

    def suspend(self) -> None:
        """Make this thread a stranger to the turn, as it is about to serve another request."""
        if not self._ended:
            self._custody.suspend()

    def end(self) -> None:
        """Release the lock. Safe to repeat, and from any thread."""
        self._ended = True
        self._custody.end()
        for block in self._blocks:
            block.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def _exit(self, *_: object) -> None:
        if not self._passed_on:
            self.end()
        self._exit_watch = None

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = WatchedExit(_exit)

    def _abandon(self, _: object = None) -> None:
        for block in self._blocks:
            block._abandon()

    __del__ = _abandon
