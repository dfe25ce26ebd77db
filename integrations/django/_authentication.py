"""What the support for REST framework and for django-ninja have in common.

Both authenticate inside the view, and so inside `ATOMIC_REQUESTS`. A request waiting there would
keep its connection, its snapshot and whatever rows its authenticator had locked. So the middleware
runs the authenticators ahead of the view, and a hook gives the view their outcome in place of a
second run. If the middleware can't see the view, the same hook takes the lock as soon as it can.
"""

from collections.abc import Callable
from typing import Any, Protocol

from django.http import HttpRequest

ATTRIBUTE = "_userlock"


class Authenticating(Protocol):
    """The part of a request's exchange that the hooks use."""

    request: HttpRequest
    is_in_view: bool

    def lock_as(self, seen_as: Any) -> None:
        """Take the lock of the user of `seen_as`, which is the request as the view gets it."""


def exchange_of(request: HttpRequest) -> Authenticating | None:
    exchange: Authenticating | None = vars(request).get(ATTRIBUTE)
    return exchange if exchange is not None and exchange.is_in_view else None


class Outcome:
    """What a call has returned or raised, for another caller to get."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.value: Any = None
        self.error: Exception | None = None
        try:
            self.value = call()
        except Exception as error:
            self.error = error

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value
