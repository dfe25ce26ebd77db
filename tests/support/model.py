"""The rule, written as plainly as it can be: the reference that both stores must match."""

from dataclasses import dataclass, field, replace

PLACE_TTL = 2500


@dataclass(eq=False)
class Ask:
    """A request, with what it knows itself."""

    resources: frozenset | None
    shared: bool
    lease: int
    max_waiters: int
    ticket: int | None = None
    fence: int = 0


@dataclass(frozen=True)
class Line:
    """What the store has of a holder or a waiter."""

    expires: int
    fence: int = 0
    claimed: bool = False


@dataclass
class Data:
    """What a new primary may have forgotten."""

    lines: dict = field(default_factory=dict)  # by Ask
    foreign: bool = False
    last_fence: int = 0
    has_issued_last_fence: bool = True  # or else a reclaim has brought it

    def copy(self):
        return replace(self, lines=dict(self.lines))


def conflict(one, other):
    overlap = None in (one.resources, other.resources) or one.resources & other.resources
    return bool(overlap) and not (one.shared and other.shared)


class Model:
    def __init__(self):
        self.now = self.tickets = self.fences = 0
        self.data = Data()
        self.in_grace = False
        self.released_in_grace = set()

    @property
    def holders(self):
        lines = self.data.lines
        return sorted([ask for ask in lines if lines[ask].fence], key=lambda ask: lines[ask].fence)

    @property
    def waiters(self):
        return sorted({*self.data.lines} - {*self.holders}, key=lambda ask: ask.ticket)

    def is_held(self, ask):
        return ask in self.holders and self.data.lines[ask].fence == ask.fence

    def acquire(self, ask, queue):
        lines, newcomer = self.data.lines, ask.ticket is None
        if ask not in self.holders:
            lines[ask] = Line(self.now + PLACE_TTL)
            if newcomer:
                ask.ticket = self.tickets = self.tickets + 1
        self._reserve()
        if ask in self.holders and self.in_grace:
            lines[ask] = replace(lines[ask], expires=max(lines[ask].expires, self.now + PLACE_TTL))
            return "busy"
        if ask in self.holders:
            ask.fence, ask.ticket = lines[ask].fence, None if newcomer else ask.ticket
            self._extend(ask)
            return "granted"
        if self.in_grace:
            queue, full = True, newcomer and len(self.waiters) > max(ask.max_waiters, 1)
        else:
            is_capped = newcomer or ask.max_waiters == 0
            full = queue and is_capped and len(self.waiters) > ask.max_waiters
        if full or not queue:
            del lines[ask]
            self._reserve()
            return "full" if full else "left"
        return "busy"

    def renew(self, ask):
        if held := self.is_held(ask):
            self._extend(ask)
        return held

    def reclaim(self, ask):
        data = self.data
        if not self.is_held(ask):
            if not self._may_reclaim(ask):
                return False
            self.forget(self._in_the_way_of(ask))
            data.lines[ask] = Line(self.now, ask.fence)
        self._extend(ask)
        if ask.fence > data.last_fence:
            data.last_fence, data.has_issued_last_fence = ask.fence, False
        return True

    def release(self, ask):
        held = self.is_held(ask) or self._may_reclaim(ask)
        self.data.lines.pop(ask, None)
        if self.in_grace:
            self.released_in_grace.add(ask)
        self._reserve()
        return held

    def advance(self, seconds):
        self.now += seconds
        self.forget([ask for ask, line in self.data.lines.items() if line.expires <= self.now])

    def forget(self, asks):
        for ask in asks:
            del self.data.lines[ask]

    def replace_primary(self, data):
        self.data, self.in_grace, self.released_in_grace = data, True, set()

    def _may_reclaim(self, ask):
        """Whether nobody can have had the lock since `ask`."""
        data = self.data
        if not self.in_grace or not ask.fence or data.foreign or ask in self.released_in_grace:
            return False
        if data.last_fence > ask.fence and data.has_issued_last_fence:
            return False
        return all(data.lines[other].fence < ask.fence for other in self._in_the_way_of(ask))

    def _in_the_way_of(self, ask):
        return [other for other in self.holders if other is not ask and conflict(ask, other)]

    def _extend(self, ask):
        line = self.data.lines[ask]
        expires = max(line.expires * line.claimed, self.now + ask.lease)
        self.data.lines[ask] = Line(expires, line.fence, claimed=True)

    def _reserve(self):
        data = self.data
        for ask in [] if data.foreign or self.in_grace else self.waiters:
            ahead = self.holders + self.waiters[: self.waiters.index(ask)]
            if not any(conflict(ask, other) for other in ahead):
                data.last_fence = self.fences = self.fences + 1
                data.has_issued_last_fence = True
                data.lines[ask] = replace(data.lines[ask], fence=self.fences)
