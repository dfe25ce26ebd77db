"""How a store wakes the requests of this process that wait for it."""

from .._runtime.clock import now
from .._runtime.parker import Parker, parker_for_caller
from .._runtime.process import PerProcess
from .base import Offer, Request


class Waiter:
    """Any thread may wake it. Only the request's own sleeps, and takes the offer."""

    request: Request
    is_asleep = False
    _offer: Offer | None = None
    _parker: Parker | None = None  # made on demand, as most requests never sleep
    _woken_at: float | None = None  # unless it has run since

    def wake(self, offer: Offer | None = None) -> None:
        self._offer = offer or self._offer
        self._woken_at = self._woken_at or now()
        if self._parker is not None:
            self._parker.unpark()

    def sleep(self, seconds: float) -> None:
        """For so long, or until it is woken, which may have happened since it last slept."""
        if self._parker is None:
            self._parker = parker_for_caller()
            if self._woken_at:
                self._parker.unpark()
        self.is_asleep = True
        self._parker.park(seconds)
        self.is_asleep, self._woken_at = False, None

    def is_responsive(self, patience: float) -> bool:
        """False if it was woken so long ago and has not run, as in a hub that is blocked."""
        woken_at = self._woken_at
        return woken_at is None or now() < woken_at + patience

    def take_offer(self) -> Offer | None:
        offer, self._offer = self._offer, None
        return offer


waiters: PerProcess[dict[str, Waiter]] = PerProcess(dict)
"""By token, from before a request's first acquire until its wait ends."""


def wake(token: str, offer: Offer | None = None) -> None:
    if waiter := waiters.get().get(token):
        waiter.wake(offer)


def wake_all() -> None:
    for waiter in waiters.get().copy().values():
        waiter.wake()
