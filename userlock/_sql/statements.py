"""What a SQL statement does, as far as its text tells."""

import re
from enum import IntEnum, auto
from functools import lru_cache


class Kind(IntEnum):  # which is quicker to hash than a plain Enum
    READ = auto()
    WRITE = auto()
    SETTING = auto()  # it touches no data, as SET and SAVEPOINT do
    SCHEMA = auto()  # DDL and maintenance, before which MySQL commits
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()


_BY_FIRST_WORD = {
    word: kind
    for kind, words in {
        Kind.READ: "SELECT WITH VALUES TABLE DECLARE FETCH EXPLAIN DESCRIBE DESC SHOW",
        Kind.SETTING: "SET RESET SAVEPOINT RELEASE PRAGMA USE CLOSE MOVE LISTEN UNLISTEN NOTIFY "
        "DISCARD DEALLOCATE XA",
        Kind.SCHEMA: "CREATE ALTER DROP RENAME TRUNCATE COMMENT GRANT REVOKE VACUUM ANALYZE "
        "OPTIMIZE REPAIR CHECK FLUSH REINDEX CLUSTER REFRESH ATTACH DETACH LOCK UNLOCK",
        Kind.BEGIN: "BEGIN START",
        Kind.COMMIT: "COMMIT END",
        Kind.ROLLBACK: "ROLLBACK ABORT",
    }.items()
    for word in words.split()
}
# MySQL runs what is inside /*! ... */, so that is not skipped as a comment.
_FIRST_WORD = re.compile(r"(?:[\s(;]|--[^\n]*|#[^\n]*|/\*(?!!).*?\*/)*+(\w*)", re.DOTALL)
_WRITING_WORD = re.compile(r"\b(?:INSERT|UPDATE|DELETE|MERGE)\b")
_TO_SAVEPOINT = re.compile(r"\bTO\b")
_LONGEST_CACHED = 4096


def kind_of(statement: str) -> Kind:
    """A statement that is not known is a write, since checking a read does no harm."""
    return _cached_kind(statement) if len(statement) <= _LONGEST_CACHED else _parse(statement)


def _parse(statement: str) -> Kind:
    text = statement.upper()
    first = _FIRST_WORD.match(text)
    kind = _BY_FIRST_WORD.get(first[1] if first else "", Kind.WRITE)
    if kind is Kind.WRITE:
        return kind
    if kind is Kind.SCHEMA and text.split(maxsplit=2)[1:2] == ["TEMPORARY"]:
        kind, text = Kind.SETTING, text.partition(";")[2]  # MySQL does not commit before this
    elif kind is Kind.SCHEMA:  # its own text may say ON DELETE, so only further statements count
        text = text.partition(";")[2]
    # The plain search comes first, as it is many times quicker on a long SELECT.
    may_write = "INSERT" in text or "UPDATE" in text or "DELETE" in text or "MERGE" in text
    if may_write and _WRITING_WORD.search(text):
        return Kind.WRITE
    return Kind.SETTING if kind is Kind.ROLLBACK and _TO_SAVEPOINT.search(text) else kind


_cached_kind = lru_cache(maxsize=512)(_parse)  # an ORM sends the same texts again and again
