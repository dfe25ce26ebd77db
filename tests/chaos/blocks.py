"""The blocks that a run's history tells of. A block is one handler's time with one user's lease."""

from dataclasses import dataclass

IDLE_AFTER = 0.25  # every user is asked for far more often than this


@dataclass
class Block:
    attempt: str
    user: int
    pid: int
    is_of_0_2: bool
    asked: float
    start: float
    end: float | None = None
    valid_until: float = 0  # the last moment at which it read `lease.locked`
    ran_out: bool = False  # its lease was lost by the clock, and not by any answer of Redis
    was_told: bool | None = None  # None: it was killed first
    was_answered: bool = True  # its release, while its lease lasted


def blocks_in(history):
    """By attempt and user, in the order of their starts."""
    blocks, killed_at = {}, {}
    for event in history:
        block = blocks.get(name := (event.get("attempt"), event.get("user")))
        if event["kind"] == "entered":
            blocks[name] = Block(*name, *[event[n] for n in ("pid", "is_of_0_2", "asked", "at")])
        elif event["kind"] == "ended":
            block.end, block.valid_until = event["at"], event["valid_until"]
            block.ran_out = event["ran_out"]
        elif event["kind"] == "left":
            block.was_told, block.was_answered = event["lost"], event["answered"]
        elif event["kind"] == "killing":
            killed_at[event["pid"]] = event["at"]
    for block in blocks.values():
        if block.end is None:
            block.end = max(block.start, killed_at[block.pid])
    return dict(sorted(blocks.items(), key=lambda item: item[1].start))


def overlaps_among(blocks):
    running = []
    for block in blocks:
        running = [earlier for earlier in running if earlier.end > block.start]
        yield from ((earlier, block) for earlier in running)
        running.append(block)


def idle_time(blocks):
    """Time in which the user had no request running under a valid lease."""
    idle, busy_until = 0, blocks[0].start
    for block in blocks:
        if block.start - busy_until > IDLE_AFTER:
            idle += block.start - busy_until
        busy_until = max(busy_until, block.start, block.valid_until)
    return idle
