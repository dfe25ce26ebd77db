"""Tokens, which name a request in the store: `CLIENT-SERIAL`."""

import itertools
import os

from .._runtime.process import PerProcess

TOKEN_LENGTH = 33  # 16 digits on each side of the hyphen


class Tokens:
    """Those of one process for one address, as written.

    The client's name tells Redis where to publish a wake-up, and tells a waiter whether its user's
    holder is "here". Failing open relies on the process's table to know of such a holder, and that
    table goes by the address. So another spelling of the address must count as another client.
    """

    def __init__(self) -> None:
        self.client = os.urandom(8).hex()
        self._serials = itertools.count(10**15)  # all of one length

    def new(self) -> str:
        return f"{self.client}-{next(self._serials)}"


def token_for_spelling(token: str, number: int) -> str:
    """For a further key that the request takes, as it does for an id such as "022"."""
    return f"{token}{number:02x}"


def is_same_request(one: str, other: str) -> bool:
    """Another spelling's key and each try of a `Quorum` add digits to the request's token."""
    return one[:TOKEN_LENGTH] == other[:TOKEN_LENGTH]


_by_address: PerProcess[dict[str, Tokens]] = PerProcess(dict)


def tokens_for(address: str) -> Tokens:
    return _by_address.get().setdefault(address, Tokens())
