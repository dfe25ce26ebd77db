"""Early entry: a woken waiter sends its claim, and enters without waiting for the answer.

That saves a round trip for each hand-over. It is safe because the wake-up proves a reservation,
and the waiter counts on no more than that until the answer has been read. Should the claim be
lost, the first renewal does its work.
"""

from ..._runtime.clock import now
from .. import base
from ..base import Busy, Granted, Offer, Renewal, Request, margin
from .calls import RenewCall
from .format import milliseconds
from .transport.multiplexer import Multiplexer

SHORTEST_RESERVATION = 1.0  # with less left, there might be no time to renew before it ends


class SentClaim:
    __slots__ = ("_call", "_multiplexer")

    def __init__(self, call: RenewCall, multiplexer: Multiplexer) -> None:
        self._call = call
        self._multiplexer = multiplexer

    def is_confirmed(self) -> bool:
        if not self._call.done:
            self._multiplexer.read_arrived()
        return bool(self._call.reply == 1)


def send_claim(
    multiplexer: Multiplexer, request: Request, queued: Busy, offer: Offer
) -> Granted | None:
    if (seconds := _time_reserved(queued, offer)) < SHORTEST_RESERVATION:
        return None
    call = RenewCall(Renewal(request, offer.fence, request.lease))
    if not multiplexer.post(call, queued.primary):
        return None
    seconds, claim = min(seconds, request.lease), SentClaim(call, multiplexer)
    return Granted(offer.fence, seconds, queued.server, False, queued.ticket, claim, queued.primary)


def _time_reserved(queued: Busy, offer: Offer) -> float:
    """The seconds from now for which the offer's reservation is certain."""
    if queued.place is None:
        return 0
    kept_at, kept_us = queued.place
    # A wake-up can be late, and tell of a reservation that has ended since. The present one was
    # made after the place was last kept, and ends when that place would have.
    if offer.fence < kept_us or offer.ends_ms != kept_us // 1000 + milliseconds(base.PLACE_TTL):
        return 0
    return kept_at + base.PLACE_TTL - margin(base.PLACE_TTL) - now()
