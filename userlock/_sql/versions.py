"""The table `userlock_versions`, and the rule for when a hold's commit conflicts with another's.

Each user has a row, and so has each resource of a user. Every checked commit gives a new random
`version` to its user's row and to the rows of the resources that it holds. A commit that holds the
whole user also sets the user's `whole_version`. So these are the values that must not have changed:

    the hold takes the whole user    the user's version
    it holds some resources           their versions, and the user's whole_version
"""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple, TypeAlias

from .._acquisition.acquisition import Acquisition, Loss
from .._acquisition.reporter import Reporter
from .._acquisition.states import OVER, Step
from .._errors import LockLost
from .._events import EventKind
from .._mode import Mode
from .._runtime.clock import now, wall_time
from .dialects import MYSQL, POSTGRESQL, Dialect
from .driver import Driver, text_of

NONE = 0  # the version of a missing row
TRUST_MISSING_FOR = 86400.0  # well below the seven days after which a row may be pruned
TRUST_CATALOG_FOR = 10.0
AGE_MARGIN = 2.0  # a row's age is the difference of two times in whole seconds
MOST_ROWS = 4000  # in one statement, as the databases limit the number of its parameters


class Row(NamedTuple):
    version: int = NONE
    whole_version: int = NONE
    age: float = inf  # the seconds since it was written, by the database's clock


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
        database: Any,
    ) -> None:
        self.acquisition = acquisition
        self.location, self.source = location, source  # as `BaseDatabase` gave them
        self.set_up: str = database.set_up  # how to create the tables
        self.is_own_error: Callable[[BaseException], bool] = database._is_own_error
        self.is_enforced = acquisition.mode is Mode.ENFORCE
        self.is_refused = False
        self.is_outdated = False  # a rival had committed between its start and its first read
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
        self._first: list[int] = []  # the watched values, as the hold first read them
        # For each, the value before and after the hold's last commit. That commit may have
        # failed after its check, or its outcome may be unknown, and neither value is a rival's.
        self._accepted: list[tuple[int, int]] = []
        self._seen_at = 0.0

    @property
    def was_read(self) -> bool:
        return bool(self._first)

    def note_read(self, rows: Rows, asked_at: float) -> bool:
        """Returns False if these come from a snapshot that disagrees with the hold's first."""
        values = self._watched(rows)
        if not self._first:
            self._accepted, self._seen_at = [(each, each) for each in values], wall_time()
            self.is_outdated |= self._has_rival_since_start(rows, asked_at)
            self._first = values
            return True
        known = zip(values, self._first, self._accepted, strict=True)
        return all(value == first or value in accepted for value, first, accepted in known)

    def is_unchanged(self, before: Rows) -> bool:
        if self.is_outdated:
            return False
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
        self._seen_at, self.is_outdated = wall_time(), False

    def note_conflict(self) -> None:
        """The commit goes ahead."""
        self._owe(EventKind.CONFLICTED)

    def refuse(self) -> None:
        """Lose the lease, if it is not lost already, and refuse every later write."""
        self.is_refused = True
        is_over = self.acquisition.state in OVER
        self.acquisition.lose(Loss.CONFLICT, Step.FIND_GONE if is_over else Step.LOSE)
        self._owe(EventKind.COMMIT_REFUSED)

    def _owe(self, kind: EventKind) -> None:
        """Listeners hear of it at the release. Now, one could use the connection in mid-commit."""
        owed = self.acquisition.unreported
        owed[kind] = owed.get(kind, 0) + 1
        if self.acquisition.state in OVER:
            self._reporter.later(self._reporter.report_end, self.acquisition)

    def _has_rival_since_start(self, rows: Rows, asked_at: float) -> bool:
        """The handler may have read a cache, and been paused, before its first statement.

        With a valid lease, only a row that is certainly younger than the hold counts, since the
        previous holder has usually committed just before this hold began.
        """
        began = self.acquisition.entered_at or asked_at
        is_lost = self.acquisition.loss() is not None
        limit = now() - began + AGE_MARGIN if is_lost else asked_at - began - AGE_MARGIN
        watched = []
        for user, *resources in self._ids_by_key:
            row = rows.get(user, _MISSING)
            # The user's row has the time of its last commit, which may have held other resources.
            is_whole = row.whole_version != NONE if is_lost else row.whole_version == row.version
            watched += [row] * (self.is_whole or is_whole)
            watched += [rows.get(each, _MISSING) for each in resources]
        return True in [row.age <= limit for row in watched]

    def refusal(self) -> LockLost:
        return self.acquisition.error(
            LockLost,
            f"the commit was refused and rolled back: another request has committed for "
            f"{self.acquisition.request.key!r} since this hold began",
        )

    def _watched(self, rows: Rows) -> list[int]:
        watched = []
        for user, *resources in self._ids_by_key:
            row = rows.get(user, _MISSING)
            watched.append(row.version if self.is_whole else row.whole_version)
            watched += [rows.get(each, _MISSING).version for each in resources]
        return watched


_MISSING = Row()


def read(driver: Driver, holds: Iterable[Versions], *, apart: bool) -> Rows:
    rows: dict[str, Row] = {}
    for ids in _in_batches([each for hold in holds for each in hold.ids]):
        statement = _select(f"version, whole_version, {driver.dialect.now} - written_at", len(ids))
        if apart:
            rows |= _by_id(driver.query_apart(statement, ids, is_often=True))
        else:
            rows |= _by_id(driver.query_often(statement, ids))
    return rows


def write(driver: Driver, holds: Sequence[Versions]) -> tuple[Rows, Rows]:
    """Change the holds' rows in the open transaction. Returns them as they were and as they are.

    From here until the commit, the rows are locked, so no rival can come in between.
    """
    version, before = new_version(), dict[str, Row]()
    whole = {each for hold in holds if hold.is_whole for each in hold.ids}
    # Everybody locks rows in the order of their ids, so nobody deadlocks.
    for ids in _in_batches(sorted({each for hold in holds for each in hold.ids})):
        of_whole = [each for each in ids if each in whole]
        statement = _upsert(driver.dialect, len(ids), len(of_whole))
        values: list[object] = []
        for each in ids:
            values += [each, version, version if each in whole else NONE]
        values += [version, *([*of_whole, version] if of_whole else [])]
        if driver.dialect is POSTGRESQL:
            is_all_whole = len(of_whole) == len(ids)
            before |= _by_id(_write_on_postgresql(driver, statement, values, is_all_whole))
        else:
            driver.change(statement, values)
            before |= _by_id(driver.query(_select(_PREVIOUS, len(ids)), ids))
    after = {k: Row(version, version if k in whole else v.whole_version) for k, v in before.items()}
    return before, after


def _in_batches(ids: list[str]) -> list[list[str]]:
    return [ids[start : start + MOST_ROWS] for start in range(0, len(ids), MOST_ROWS)]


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
            return driver.query_often(upsert, values)
        is_asking = True
    # The values can stand in the text, as they are our own hexadecimal digests and integers.
    text = upsert.replace("?", "%r") % tuple(values) + f", {_HAS_DEFERRABLE}" * is_asking
    rows = driver.query_after("SET CONSTRAINTS ALL IMMEDIATE", text)
    if prepared is not None and is_asking:
        prepared.has_deferrable, prepared.catalog_read_at = rows[0][-1], now()
    return [row[:3] for row in rows]


_PREVIOUS = "previous_version, previous_whole_version"
_HAS_DEFERRABLE = "EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgdeferrable)"


def _by_id(rows: Iterable[Sequence[Any]]) -> Rows:
    # A driver can be set to give numbers as text.
    return {text_of(row[0]): Row(*map(int, row[1:])) for row in rows}


@lru_cache(maxsize=64)
def _select(columns: str, count: int) -> str:
    return f"SELECT id, {columns} FROM userlock_versions WHERE id IN ({', '.join('?' * count)})"


@lru_cache(maxsize=64)
def _upsert(dialect: Dialect, count: int, whole_count: int) -> str:
    """One statement for new and old rows: on MySQL, UPDATE and then INSERT can deadlock."""
    clause = "ON DUPLICATE KEY UPDATE" if dialect is MYSQL else "ON CONFLICT (id) DO UPDATE SET"
    old = "userlock_versions"
    # MySQL assigns from left to right, so the previous values come first.
    changes = [
        f"previous_version = {old}.version",
        f"previous_whole_version = {old}.whole_version",
        f"written_at = {dialect.now}",
        "version = ?",
    ]
    if whole_count:  # a hold of some resources leaves this column as it is
        is_whole = f"{old}.id IN ({', '.join('?' * whole_count)})"
        changes += [f"whole_version = CASE WHEN {is_whole} THEN ? ELSE {old}.whole_version END"]
    return (
        f"INSERT INTO userlock_versions (id, version, whole_version, {_PREVIOUS}, written_at) "
        f"VALUES {', '.join([f'(?, ?, ?, {NONE}, {NONE}, {dialect.now})'] * count)} "
        f"{clause} {', '.join(changes)}"
        f"{f' RETURNING id, {_PREVIOUS}' if dialect is POSTGRESQL else ''}"
    )
