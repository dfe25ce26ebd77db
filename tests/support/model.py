"""The rule, written as plainly as it can be: the reference that both stores must match."""

from dataclasses import dataclass

PLACE_TTL = 2500


@dataclass(eq=False)
class Ask:
    resources: frozenset | None
    shared: bool
    lease: int
    max_waiters: int
    ticket: int | None = None
    expires: int = 0
    claimed: bool = False


def conflict(one, other):
    overlap = None in (one.resources, other.resources) or one.resources & other.resources
    return bool(overlap) and not (one.shared and other.shared)


class Model:
    def __init__(self):
        self.now = self.tickets = 0
        self.holders, self.waiters = [], []
        self.foreign = False

    def acquire(self, ask, queue):
        newcomer = ask.ticket is None
        if ask not in self.holders:
            ask.expires, ask.claimed = self.now + PLACE_TTL, False
            if newcomer:
                ask.ticket = self.tickets = self.tickets + 1
            self.waiters = sorted({*self.waiters, ask}, key=lambda each: each.ticket)
        self._reserve()
        if ask in self.holders:
            ask.expires = max(ask.expires * ask.claimed, self.now + ask.lease)
            ask.claimed, ask.ticket = True, None if newcomer else ask.ticket
            return "granted"
        full = queue and newcomer and len(self.waiters) > ask.max_waiters
        if full or not queue:
            self.release(ask)
        return "full" if full else "busy"

    def renew(self, ask):
        if held := ask in self.holders and ask.claimed:
            ask.expires = max(ask.expires, self.now + ask.lease)
        return held

    def release(self, ask):
        held = ask in self.holders and ask.claimed
        self._keep(lambda each: each is not ask)
        self._reserve()
        return held

    def advance(self, seconds):
        self.now += seconds
        self._keep(lambda each: each.expires > self.now)

    def _keep(self, wanted):
        self.holders = list(filter(wanted, self.holders))
        self.waiters = list(filter(wanted, self.waiters))

    def _reserve(self):
        for ask in [] if self.foreign else self.waiters[:]:
            ahead = self.holders + self.waiters[: self.waiters.index(ask)]
            if not any(conflict(ask, other) for other in ahead):
                self.waiters.remove(ask)
                self.holders.append(ask)
