"""What a connection must find out about its server before it sends any call."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, TypeAlias

from redis import RedisError

from ...base import Grace

GREET_AGAIN_AFTER = 0.45
"""Seconds after which a new greeting goes along with the next call, at no cost in round trips."""
TRUSTED_FOR = 1.0
"""Seconds after which a call waits for a new greeting.

A server can be demoted and promoted again while a connection stays open, but hardly so quickly.
"""


@dataclass(slots=True, eq=False)
class Primary:
    """One server, from its start or promotion to its end as a primary."""

    name: str = ""  # empty if the server can't be told from its successor
    seen_at: float = -inf  # before the last greeting that found it, on any connection
    grace: Grace | None = None
    grace_by_server: str = ""  # the same times, as the scripts take them
    error: RedisError | None = None  # why the greeting failed, so that nothing here is known


UNGREETED = Primary(seen_at=inf)
"""For a connection that needs no greeting, or whose server hides INFO."""


class Question(NamedTuple):
    """One round trip of a greeting. `then` takes the reply, and must not block."""

    command: bytes
    then: "Callable[[Any], Question | Primary]"


Greet: TypeAlias = Callable[[], Question]
