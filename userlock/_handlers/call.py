"""One call of a handler, and the users and keys that are read from its arguments."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from .._errors import LockUsageError
from .._user import Guest, User, quoted
from .parameters import MISSING
from .rule import Rule


class Call(NamedTuple):
    rule: Rule
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def read(self, source: Callable[..., object] | str) -> object:
        """The argument that `source` names, or what `source` gives for the arguments."""
        if not isinstance(source, str):
            return source(*self.args, **self.kwargs)
        parameters = self.rule._parameters
        if (value := parameters.value_of(source, self.args, self.kwargs)) is not MISSING:
            return value
        if source not in parameters.single:
            raise LockUsageError(f"{self.rule._label!r} was called without a value for {source!r}")
        if self.rule._is_guard:
            parameters.signature.bind(*self.args, **self.kwargs)  # raises Python's own TypeError
        return None

    @property
    def owner(self) -> object:
        """The `self` or `cls` of a method that a guard wraps, or else None."""
        return self.args[0] if self.args and self.rule._parameters.is_method else None

    def arguments(self) -> dict[str, object]:
        """By parameter, with defaults applied. A method's `self` is left out."""
        if (bound := self._bound()) is None:
            return {"*args": self.args, "**kwargs": self.kwargs}
        bound.apply_defaults()
        return dict([*bound.arguments.items()][self.rule._parameters.is_method :])

    def omitted(self) -> list[str]:
        """The parameters for which the call gives nothing."""
        bound = self._bound()
        return [n for n in bound.signature.parameters if n not in bound.arguments] if bound else []

    def _bound(self) -> inspect.BoundArguments | None:
        try:
            return self.rule._parameters.signature.bind_partial(*self.args, **self.kwargs)
        except (TypeError, ValueError):  # it has no signature, or a decorator changes the call
            return None

    def users(self, user: Callable[[], object] | str) -> Iterable[object]:
        """The request's own user, and then those of `also=`. Nobody if the call is anonymous."""
        own = self._as_user(self._required(user)) if isinstance(user, str) else user()
        # Nobody has vouched for an anonymous caller or a guest, who must not be able to hold up
        # other users. An adapter does not even ask `also=`, which may need a logged-in user.
        if own is None or isinstance(own, Guest):
            if self.rule._is_guard and next(self._others(), MISSING) is not MISSING:
                who = "with None as its user" if own is None else "of a guest"
                raise LockUsageError(f"a request {who} can't lock other users through also=")
            return [] if own is None else [own]
        return chain([own], self._others())

    def _others(self) -> Iterator[object]:
        lists = [
            map(self._as_user, _listed(self._required(also)))
            if isinstance(also, str)
            else _listed(self.read(also))
            for also in self.rule._also
        ]
        return chain.from_iterable(lists)

    def _required(self, name: str) -> object:
        if (argument := self.read(name)) is None:
            raise LockUsageError(
                f"{self.rule._label!r} was called with {name}=None, which names no user; "
                "to allow anonymous calls, give a callable as user="
            )
        return argument

    def _as_user(self, argument: object) -> object:
        """A (region, id) pair reaches a job as a list, by way of JSON."""
        is_pair = isinstance(argument, list) and not self.rule._is_guard
        return tuple(argument) if is_pair else argument  # type: ignore[arg-type]


def _listed(others: object) -> Iterable[object]:
    """What `also=` gave, if it is a list of users."""
    # Given a default region, the pair ("KR", 7) would pass for two bare ids and lock neither.
    is_pair = isinstance(others, tuple) and False in [
        isinstance(each, User | tuple) for each in others[:2]
    ]
    if is_pair or isinstance(others, str | bytes) or not isinstance(others, Iterable):
        raise LockUsageError(f"also= must give a list of users, not {quoted(others)}")
    return others
