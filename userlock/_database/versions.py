"""The table `userlock_versions`, and the rule for when a block's commit conflicts with another's.

Each user has a row, and so has each resource of a user. Every checked commit gives a new random
`version` to its user's row and to the rows of the resources that it holds. A commit that holds the
whole user also sets the user's `whole_version`. So these are the values that must not have changed:

    the block holds the whole user    the user's version
    it holds some resources           their versions, and the user's whole_version
"""

import hashlib
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from .._acquisition.acquisition import Acquisition, Loss
from .._acquisition.reporter import Reporter
from .._acquisition.states import OVER, Step
from .._errors import LockLost
from .._events import EventKind
from .._mode import Mode
from .._runtime.clock import wall_time
from .driver import MYSQL, POSTGRESQL, Dialect, Driver

NONE = 0  # the version of a missing row
TRUST_MISSING_FOR = 86400.0  # well below the seven days after which a row may be pruned


class Row(NamedTuple):
    version: int = NONE
    whole_version: int = NONE


Rows: TypeAlias = Mapping[str, Row]
"""By id."""


def row_id(*names: str) -> str:
    """A digest, so that names of any length compare exactly, whatever the collation."""
    texts = [name.encode(errors="surrogatepass") for name in names]
    return hashlib.sha256(b"\xff".join(texts)).hexdigest()


def new_version() -> int:
    """Random, so that no version repeats, also after its row has been pruned."""
    return int.from_bytes(os.urandom(8)) >> 1 or 1


class Versions:
    """What one acquisition has seen of its rows in one database."""

    def __init__(
        self, acquisition: Acquisition, reporter: Reporter, source: Hashable, set_up: str
    ) -> None:
        self.acquisition = acquisition
        self.source = source
        self.set_up = set_up  # how to create the tables
        self.is_enforced = acquisition.mode is Mode.ENFORCE
        self.is_refused = False
        self.receipts: dict[Any, Any] = {}  # the receipt of each run under way, to that run
        self._reporter = reporter
        key, resources = acquisition.request.key, acquisition.request.scope.resources
        self.is_whole = resources is None
        self.ids = [row_id(key), *[row_id(key, each) for each in resources or ()]]
        self._first: list[int] = []  # the watched values, as the block first read them
        # For each, the value before and after the block's last commit. That commit may have
        # failed after its check, or its outcome may be unknown, and neither value is a rival's.
        self._accepted: list[tuple[int, int]] = []
        self._seen_at = 0.0

    @property
    def was_read(self) -> bool:
        return bool(self._first)

    def note_read(self, rows: Rows) -> bool:
        """Returns False if these come from a snapshot that disagrees with the block's first."""
        values = self._watched(rows)
        if not self._first:
            self._accepted, self._seen_at = [(each, each) for each in values], wall_time()
            self._first = values
            return True
        known = zip(values, self._first, self._accepted, strict=True)
        return all(value == first or value in accepted for value, first, accepted in known)

    def is_unchanged(self, before: Rows) -> bool:
        # A row that is missing may have been pruned, but not one that was written this recently.
        trusts_missing = wall_time() - self._seen_at < TRUST_MISSING_FOR
        pairs = zip(self._watched(before), self._accepted, strict=True)
        return all(trusts_missing if value == NONE else value in known for value, known in pairs)

    def note_commit(self, before: Rows, after: Rows) -> None:
        self._accepted = list(zip(self._watched(before), self._watched(after), strict=True))
        self._seen_at = wall_time()

    def note_conflict(self) -> None:
        """The commit goes ahead. As with a refusal, listeners hear of it when the block ends."""
        owed = self.acquisition.unreported
        owed[EventKind.CONFLICTED] = owed.get(EventKind.CONFLICTED, 0) + 1
        if self.acquisition.state in OVER:
            self._reporter.later(self._reporter.report_end, self.acquisition)

    def refuse(self) -> None:
        """Lose the lease, if it is not lost already, and refuse every later write."""
        self.is_refused = True
        self.acquisition.lose(Loss.CONFLICT)
        # Not reported here: a listener may use the connection, which is in the middle of a commit.
        # A block that still runs reports its loss when it ends, at the latest.
        if self.acquisition.state in OVER:
            self.acquisition.lose(Loss.CONFLICT, Step.FIND_GONE)
            self._reporter.later(self._reporter.report_loss, self.acquisition)

    def refusal(self) -> LockLost:
        return self.acquisition.error(
            LockLost,
            f"the commit was refused and rolled back: another request has committed for "
            f"{self.acquisition.request.key!r} since this one first read from the database",
        )

    def _watched(self, rows: Rows) -> list[int]:
        user = rows.get(self.ids[0], _MISSING)
        if self.is_whole:
            return [user.version]
        return [user.whole_version, *[rows.get(each, _MISSING).version for each in self.ids[1:]]]


_MISSING = Row()


def read(driver: Driver, blocks: Iterable[Versions], *, apart: bool) -> Rows:
    ids = [each for block in blocks for each in block.ids]
    statement = _select("version, whole_version", len(ids))
    return _by_id((driver.query_apart if apart else driver.query)(statement, ids))


def write(driver: Driver, blocks: Iterable[Versions]) -> tuple[Rows, Rows]:
    """Change the blocks' rows in the open transaction. Returns them as they were and as they are.

    From here until the commit, the rows are locked, so no rival can come in between.
    """
    new: dict[str, Row] = {}
    for block in blocks:
        for each in block.ids:
            version, whole_version = new.get(each) or Row(new_version())
            new[each] = Row(version, version if block.is_whole else whole_version)
    ids = sorted(new)  # everybody locks rows in this order, so nobody deadlocks
    statement = _upsert(driver.dialect, len(ids), all(row.whole_version for row in new.values()))
    if driver.dialect is POSTGRESQL:
        # Left until the commit, a deferred foreign key could wait for a transaction that is
        # itself waiting for these rows. The values can stand in the text, as they are only our
        # own hexadecimal digests and integers.
        literals = tuple([value for each in ids for value in (f"'{each}'", *new[each])])
        statement = f"{statement.replace('?', '%s') % literals} RETURNING id, {_PREVIOUS}"
        rows = driver.query_after("SET CONSTRAINTS ALL IMMEDIATE", statement)
    else:
        driver.change(statement, [value for each in ids for value in (each, *new[each])])
        rows = driver.query(_select(_PREVIOUS, len(ids)), ids)
    before = _by_id(rows)
    after = {
        each: Row(version, whole_version or before[each].whole_version)
        for each, (version, whole_version) in new.items()
    }
    return before, after


_PREVIOUS = "previous_version, previous_whole_version"


def _by_id(rows: Iterable[Sequence[int]]) -> Rows:
    return {str(each): Row(version, whole_version) for each, version, whole_version in rows}


@lru_cache(maxsize=64)
def _select(columns: str, count: int) -> str:
    return f"SELECT id, {columns} FROM userlock_versions WHERE id IN ({', '.join('?' * count)})"


@lru_cache(maxsize=64)
def _upsert(dialect: Dialect, count: int, is_all_whole: bool) -> str:
    """One statement for new and old rows: on MySQL, UPDATE and then INSERT can deadlock."""
    clause, old, new = "ON CONFLICT (id) DO UPDATE SET", "userlock_versions.{}", "excluded.{}"
    if dialect is MYSQL:
        clause, old, new = "ON DUPLICATE KEY UPDATE", "{}", "VALUES({})"
    whole_version = new.format("whole_version")
    if not is_all_whole:  # a hold of some resources leaves it as it is
        whole_version = f"COALESCE(NULLIF({whole_version}, {NONE}), {old.format('whole_version')})"
    # MySQL assigns from left to right, so the previous values come first.
    return (
        f"INSERT INTO userlock_versions (id, version, whole_version, {_PREVIOUS}, written_at) "
        f"VALUES {', '.join([f'(?, ?, ?, {NONE}, {NONE}, {dialect.now})'] * count)} {clause} "
        f"previous_version = {old.format('version')}, "
        f"previous_whole_version = {old.format('whole_version')}, "
        f"version = {new.format('version')}, "
        f"whole_version = {whole_version}, "
        f"written_at = {new.format('written_at')}"
    )
