"""A campaign is cut into seeded pieces. Each runs in a process of its own, and saves its result."""

import json
import multiprocessing
import multiprocessing.connection
import random
import shutil
import signal
import time
import traceback
from itertools import chain
from typing import NamedTuple

from tests.support.history import code_version, git

from .campaign import COMMON_FAULTS, Campaign
from .checker import check
from .setups import SETUPS

# The short form has each kind of fault, and each set-up, at least once. The slowest come first.
SHORT = {
    "sentinel": ["quick_failover", "split_brain", "sentinel_partition"],
    "sentinel-confirmed": ["restart", "lagging_failover", "lagging_replica"],
    "cluster": ["kill", "quick_failover", "migration"],
    "cluster-confirmed": ["bus_partition", "close_idle", "silence_idle"],
    "mixed": ["restart", "pause_holder", "kill_holder"],
    "quorum": ["restart", "freeze", "partition"],
    "server": ["kill_after_commit", "restart_database"],
}
assert set(chain(*SHORT.values())) == set(
    chain(COMMON_FAULTS, *(s.faults for _, s in SETUPS.values()))
)
SHORT_WITH_LOCK_ALONE = {"sentinel-confirmed", "cluster"}

# The faults under which each breakage shows, and what the checker must then say.
BROKEN = {
    "lock": (["pause_holder"] * 2, ["two valid leases overlapped"]),
    "grace": (["restart"] * 3, ["two valid leases overlapped", "an update was lost"]),
    "commit check": (["restart"] * 3, ["an update was lost"]),
    "receipt": (["kill_after_commit"] * 2, ["a key was applied twice"]),
}


class Piece(NamedTuple):
    name: str
    setup: str
    seed: str
    faults: list
    is_checked: bool  # or else its workers have the lock alone
    breakage: str | None = None


def long_pieces(setups, seed, count, rounds):
    """Each piece has every fault of its set-up equally often, as nearly as `count` allows.

    Every second round has the lock alone.
    """
    for number in range(1, rounds + 1):
        for setup in setups:
            name = f"{setup}-seed{seed}-{count}faults-{number}"
            chance, kinds = random.Random(name), [*SETUPS[setup][1].faults, *COMMON_FAULTS]
            faults = [each for _ in range(count) for each in chance.sample(kinds, len(kinds))]
            yield Piece(name, setup, name, faults[:count], is_checked=number % 2 == 1)


def short_pieces(setups, seed):
    for setup in [each for each in SHORT if each in setups]:
        name, faults = f"{setup}-seed{seed}", SHORT[setup]
        faults = random.Random(name).sample(faults, len(faults))
        yield Piece(name, setup, name, faults, is_checked=setup not in SHORT_WITH_LOCK_ALONE)


def broken_pieces(seed):
    for breakage, (faults, _) in BROKEN.items():
        name = f"broken-{breakage.replace(' ', '-')}-seed{seed}"
        yield Piece(name, "server", name, faults, breakage != "grace", breakage)


def result_of(piece, folder):
    path = folder / f"{piece.name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def run_all(pieces, folder, jobs, version):
    """Yields each piece as it ends. One that has a result is never run again, even if it failed."""
    waiting = [piece for piece in pieces if result_of(piece, folder) is None]
    running = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                piece = waiting.pop(0)
                arguments = (piece, folder, version)
                process = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
                process.start()
                running[process.sentinel] = process, piece
            for sentinel in multiprocessing.connection.wait(list(running)):
                process, piece = running.pop(sentinel)
                process.join()
                yield piece
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.join()


def _run(piece, folder, version):
    interruptions = []

    def interrupt(*_):
        interruptions.append(True)
        if len(interruptions) == 1:  # a second would cut short the stopping of the servers
            raise SystemExit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)

    shutil.rmtree(files := folder / piece.name, ignore_errors=True)  # of an interrupted try
    files.mkdir()
    result = {**piece._asdict(), "commit": git("rev-parse", "HEAD").strip(), "code": version}
    started = time.monotonic()
    try:
        campaign = Campaign(files, piece.seed)
        options = {"is_checked": piece.is_checked, "breakage": piece.breakage}
        history = campaign.run(SETUPS[piece.setup][1], piece.faults, **options)
        assert code_version("tests/chaos") == version, "the code was changed during the run"
        counts, broken = check(history)
        result |= {"counts": counts, "broken": broken}
    except Exception:
        result["error"] = traceback.format_exc()
    if not interruptions:
        result["seconds"] = round(time.monotonic() - started, 1)
        (draft := folder / f"{piece.name}.draft").write_text(json.dumps(result, indent=1))
        draft.rename(draft.with_suffix(".json"))
