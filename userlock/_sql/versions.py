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
from .._runtime.clock import now, wall_time
from .driver import MYSQL, POSTGRESQL, Dialect, Driver

NONE = 0  # the version of a missing row
TRUST_MISSING_FOR = 86400.0  # well below the seven days after which a row may be pruned
TRUST_CATALOG_FOR = 10.0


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
        self,
        acquisition: Acquisition,
        reporter: Reporter,
        location: Any,
        source: Hashable,
        set_up: str,
    ) -> None:
        self.acquisition = acquisition
        self.location, self.source = location, source  # as `BaseDatabase` gave them
        self.set_up = set_up  # how to create the tables
        self.is_enforced = acquisition.mode is Mode.ENFORCE
        self.is_refused = False
        self.receipts: dict[Any, Any] = {}  # the receipt of each run under way, to that run
        self._reporter = reporter
        resources = acquisition.request.scope.resources
        self.is_whole = resources is None
        # For each spelling of the user's id, the id of its row and then those of its resources.
        self._ids_by_key = [
            [
                row_id(each.request.key),
                *[row_id(each.request.key, name) for name in resources or ()],
            ]
            for each in (acquisition, *acquisition.other_spellings)
        ]
        self.ids = [each for ids in self._ids_by_key for each in ids]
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
        for value, accepted in zip(self._watched(before), self._accepted, strict=True):
            if value == NONE:
                # The row may have been pruned, but not if it was written since a recent read.
                if wall_time() - self._seen_at >= TRUST_MISSING_FOR:
                    return False
            elif value not in accepted:
                return False
        return True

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
        watched = []
        for user, *resources in self._ids_by_key:
            row = rows.get(user, _MISSING)
            watched.append(row.version if self.is_whole else row.whole_version)
            watched += [rows.get(each, _MISSING).version for each in resources]
        return watched


_MISSING = Row()


def read(driver: Driver, blocks: Iterable[Versions], *, apart: bool) -> Rows:
    ids = [each for block in blocks for each in block.ids]
    statement = _select("version, whole_version", len(ids))
    if apart:
        return _by_id(driver.query_apart(statement, ids, is_often=True))
    return _by_id(driver.query_often(statement, ids))


def write(driver: Driver, blocks: Iterable[Versions]) -> tuple[Rows, Rows]:
    """Change the blocks' rows in the open transaction. Returns them as they were and as they are.

    From here until the commit, the rows are locked, so no rival can come in between.
    """
    new: dict[str, Row] = {}
    is_all_whole = True
    for block in blocks:
        is_all_whole &= block.is_whole
        for each in block.ids:
            version, whole_version = new.get(each) or (new_version(), NONE)
            new[each] = Row(version, version if block.is_whole else whole_version)
    ids = sorted(new)  # everybody locks rows in this order, so nobody deadlocks
    statement = _upsert(driver.dialect, len(ids), is_all_whole)
    values = [value for each in ids for value in (each, *new[each])]
    if driver.dialect is POSTGRESQL:
        before = _by_id(_write_on_postgresql(driver, statement, values, is_all_whole))
    else:
        driver.change(statement, values)
        before = _by_id(driver.query(_select(_PREVIOUS, len(ids)), ids))
    for each, (version, whole_version) in new.items():
        if whole_version == NONE:
            new[each] = Row(version, before[each].whole_version)
    return before, new


def _write_on_postgresql(
    driver: Driver, upsert: str, values: Sequence[object], is_all_whole: bool
) -> Sequence[Any]:
    """Check deferred constraints and then run the upsert, in one round trip.

    Left until the commit, a deferred foreign key could wait for a transaction that is itself
    waiting for these rows. But a query that shares its round trip can't be prepared, and planning
    it costs as much as a trip. So the upsert goes alone if the database lately had nothing to
    defer. Only holds of whole users do that: should a migration have added such a key since,
    they can deadlock only with a transaction that conflicts with them anyway.
    """
    prepared = driver.prepared if is_all_whole else None
    is_asking = False
    if prepared is not None and not prepared.has_deferrable:
        if now() < prepared.catalog_read_at + TRUST_CATALOG_FOR:
            return prepared.query(upsert, values)
        is_asking = True
    # The values can stand in the text, as they are our own hexadecimal digests and integers.
    text = upsert.replace("?", "%r") % tuple(values) + f", {_HAS_DEFERRABLE}" * is_asking
    rows = driver.query_after("SET CONSTRAINTS ALL IMMEDIATE", text)
    if prepared is not None and is_asking:
        prepared.has_deferrable, prepared.catalog_read_at = rows[0][-1], now()
    return rows


_PREVIOUS = "previous_version, previous_whole_version"
_HAS_DEFERRABLE = "EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgdeferrable)"


def _by_id(rows: Iterable[Sequence[int]]) -> Rows:
    return {str(row[0]): Row(row[1], row[2]) for row in rows}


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
        f"{f' RETURNING id, {_PREVIOUS}' if dialect is POSTGRESQL else ''}"
    )
