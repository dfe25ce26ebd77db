"""What a SQL statement does, as far as its text tells."""

import re
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from .builtins import is_built_in
from .dialects import MYSQL, POSTGRESQL, SQLITE, Dialect


class Kind(IntEnum):
    """Of several statements in one text, the greatest counts."""

    SETTING = auto()  # it touches no data, as SET and SAVEPOINT do
    READ = auto()
    SCHEMA = auto()  # DDL and maintenance, before which MySQL commits
    BEGIN = auto()
    ROLLBACK = auto()
    COMMIT = auto()
    WRITE = auto()
    PROCEDURE = auto()  # it may write, and may commit what it writes
    SCRIPT = auto()  # it writes and commits, so it can't be wrapped in a transaction


class Lifetime(IntEnum):
    """How long a statement's effects, other than its changes to data, stay on the connection."""

    NONE = auto()
    TRANSACTION = auto()  # as a row lock, a savepoint or SET LOCAL
    CONNECTION = auto()  # as SET, a temporary table or an advisory lock


class Statement(NamedTuple):
    kind: Kind
    state: Lifetime = Lifetime.NONE
    functions: frozenset[str] = frozenset()  # that it calls, and that may write
    words: tuple[str, ...] = ()  # in capitals; only of a statement that controls the transaction

    @property
    def makes_read_only(self) -> bool:
        """Whether it does so for this transaction, and not for the later ones."""
        is_for_later = not {"SESSION", "GLOBAL", "PERSIST"}.isdisjoint(self.words)
        is_named = "TRANSACTION_READ_ONLY" in self.words or {"READ", "ONLY"} <= {*self.words}
        return is_named and not is_for_later

    @property
    def savepoint(self) -> str:
        """The name that it ends with, however quoted. Empty if that was written as a literal."""
        return "" if self.words[-1] in ("SAVEPOINT", "RELEASE") else self.words[-1].lstrip("_")

    @property
    def may_write(self) -> bool:
        return self.kind >= Kind.WRITE or bool(self.functions)


_BY_FIRST_WORD = {
    word: kind
    for kind, words in {
        Kind.READ: "SELECT WITH VALUES TABLE DECLARE FETCH EXPLAIN DESCRIBE DESC SHOW COPY",
        Kind.SETTING: "SET RESET SAVEPOINT RELEASE PRAGMA USE CLOSE MOVE LISTEN UNLISTEN NOTIFY "
        "DISCARD DEALLOCATE PREPARE XA",
        Kind.SCHEMA: "CREATE ALTER DROP RENAME COMMENT GRANT REVOKE VACUUM ANALYZE OPTIMIZE "
        "REPAIR CHECK FLUSH REINDEX CLUSTER REFRESH ATTACH DETACH LOCK UNLOCK",
        Kind.BEGIN: "BEGIN START",
        Kind.COMMIT: "COMMIT END",
        Kind.ROLLBACK: "ROLLBACK ABORT",
        Kind.PROCEDURE: "CALL DO",
    }.items()
    for word in words.split()
}

_PLACEHOLDER = r"%\(\w+\)S"
_STANDARD = rf"--[^\n]*|{_PLACEHOLDER}|'[^']*'"
# What is not code. A group has a quoted name, which may be a function's.
_NOT_CODE = {
    POSTGRESQL: re.compile(
        r"\bE'(?:[^'\\]++|\\.|'')*+'|(?<![\w$])\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$|"
        rf'/\*(?:/\*.*?\*/|.)*?\*/|{_STANDARD}|(?P<name>"[^"]*")',
        re.DOTALL,
    ),
    # MySQL runs what is inside /*! ... */, so only the start of that is dropped.
    MYSQL: re.compile(
        rf"/\*M?!\d*|/\*.*?\*/|(?:#|--\s)[^\n]*|{_PLACEHOLDER}|'(?:[^'\\]++|\\.)*+'|"
        r'"(?:[^"\\]++|\\.)*+"|(?P<name>`[^`]*`)',
        re.DOTALL,
    ),
    SQLITE: re.compile(
        rf'/\*.*?\*/|{_STANDARD}|(?P<name>"[^"]*"|`[^`]*`|\[[^\]]*\])',
        re.DOTALL,
    ),
}
_PLAIN_WRITE = re.compile(r"\s*(?:INSERT|UPDATE|DELETE)\b", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_WRITING_WORD = re.compile(
    r"(?<![.:@$\w])(?<!\bAS )(?:UPDATE|DELETE|INSERT(?!\s*\()|(?:MERGE|REPLACE)\s+INTO)\b"
)
_FOR_UPDATE = re.compile(r"\bFOR\s+(?:NO\s+KEY\s+)?UPDATE\b")
_SHARED_LOCK = re.compile(r"\bFOR\s+(?:KEY\s+)?SHARE\b|\bLOCK\s+IN\s+SHARE\b")
_LASTING = re.compile(r":=|\bINTO\b|^\W*DECLARE\b")
_CALL = re.compile(r'(?<![\w$."])(AS\s+|::\s*)?([\w$."]++)\s*\(')
_COLUMNS_OF_WITH = re.compile(
    r'(?:\bWITH|\bRECURSIVE|\),)\s*[\w$"]+\s*\([\w\s,"]*\)\s*AS\s*\(\s*(?=SELECT|VALUES)'
)
_COPY_FROM = re.compile(r"\W*COPY\s+[^(\s]+\s*(?:\([^)]*\)\s*)?FROM\b")
_ROUTINE = re.compile(r"\W*CREATE\b[^;(]*?\b(?:PROCEDURE|FUNCTION|TRIGGER|EVENT)\b[^;]*\bBEGIN\b")
_QUERY_OF_TABLE = re.compile(r"\W*CREATE\b[\w\s]*?\bTABLE\b.*?\bAS\W+WITH\b", re.DOTALL)
_ENDS_WITH_TRANSACTION = ("SAVEPOINT", "RELEASE", "LOCAL", "TRANSACTION", "CONSTRAINTS", "NOTIFY")
_LONGEST_CACHED = 16384


def parse(text: str, dialect: Dialect) -> Statement:
    """A statement that is not known is a write, since checking a read does no harm."""
    if _PLAIN_WRITE.match(text) and ";" not in text:  # which may be long, and seldom repeats
        return Statement(Kind.WRITE, Lifetime.TRANSACTION)
    return (_parse_cached if len(text) <= _LONGEST_CACHED else _parse)(text, dialect)


def _parse(text: str, dialect: Dialect) -> Statement:
    code = _NOT_CODE.get(dialect, _NOT_CODE[SQLITE]).sub(_blank, text.upper())
    if _ROUTINE.match(code):  # its body has statements that do not run now, but more may follow it
        is_alone = _WORD.findall(code.rstrip("; \t\r\n").rpartition(";")[2])[:1] in (
            ["END"],
            ["CREATE"],
        )
        return Statement(Kind.SCHEMA if is_alone else Kind.SCRIPT, Lifetime.CONNECTION)
    parts = [_parse_one(each, dialect) for each in code.split(";") if _WORD.search(each)]
    if len(parts) < 2:
        return parts[0] if parts else Statement(Kind.SETTING)
    kinds = {each.kind for each in parts}
    functions = frozenset[str]().union(*[each.functions for each in parts])
    commits = {Kind.BEGIN, Kind.COMMIT, Kind.ROLLBACK, *[Kind.SCHEMA] * (dialect is MYSQL)}
    is_script = kinds & commits and (functions or max(kinds) >= Kind.WRITE)
    state = max(Lifetime.TRANSACTION, *[each.state for each in parts])
    words = tuple([word for each in parts for word in each.words])
    return Statement(Kind.SCRIPT if is_script else max(kinds), state, functions, words)


_parse_cached = lru_cache(maxsize=512)(_parse)  # an ORM sends the same texts again and again


def _blank(found: re.Match[str]) -> str:
    """A quoted name keeps its quotes and stays one word, so that it is no keyword."""
    name = found["name"]
    return f'"_{re.sub(r"[^A-Z0-9_$]", "_", name[1:-1])}"' if name else " "


def _parse_one(code: str, dialect: Dialect) -> Statement:
    first = next(_WORD.finditer(code))[0]
    kind = _BY_FIRST_WORD.get(first, Kind.WRITE)
    if first == "TRUNCATE" and dialect is MYSQL:
        kind = Kind.SCRIPT
    if kind is Kind.READ or (first == "DO" and dialect is MYSQL):
        return _parse_read(code, first)
    if kind >= Kind.WRITE:
        return Statement(kind, Lifetime.TRANSACTION if kind is Kind.WRITE else Lifetime.CONNECTION)

    words = tuple(_WORD.findall(code))
    if words[:2] == ("SET", "STATEMENT") and (inner := re.search(r"\bFOR\s+(\w.*)", code, re.S)):
        return _parse_one(inner[1], dialect)  # MariaDB's settings for one statement
    if words[:2] in (("XA", "END"), ("PREPARE", "TRANSACTION")):  # no check could come after these
        return Statement(Kind.COMMIT, Lifetime.CONNECTION, words=words)
    if (query := _QUERY_OF_TABLE.match(code)) and _WRITING_WORD.search(code, query.end()):
        return Statement(Kind.WRITE, Lifetime.CONNECTION)
    if kind is Kind.SCHEMA:  # MySQL does not commit before it makes or drops a temporary table
        return Statement(
            Kind.SETTING if words[1:2] == ("TEMPORARY",) else kind, Lifetime.CONNECTION
        )
    if kind is Kind.ROLLBACK and "TO" in words:
        return Statement(Kind.SETTING, Lifetime.TRANSACTION)
    if kind is not Kind.SETTING:
        return Statement(kind, words=words)
    if first == "SET" and dialect is MYSQL:
        if re.search(r"\bAUTOCOMMIT\s*:?=(?!\s*(?:0|OFF|FALSE)\b)", code):
            return Statement(Kind.COMMIT, Lifetime.CONNECTION, words=words)
        if functions := _functions_in(code):
            return Statement(Kind.READ, Lifetime.CONNECTION, functions)
    is_brief = not set(words[:2]).isdisjoint(_ENDS_WITH_TRANSACTION)
    return Statement(kind, Lifetime.TRANSACTION if is_brief else Lifetime.CONNECTION, words=words)


def _parse_read(code: str, first: str) -> Statement:
    if first in ("SHOW", "DESCRIBE", "DESC", "EXPLAIN") and not re.search(r"\bANALY[SZ]E\b", code):
        return Statement(Kind.READ)
    may_nest_a_write = first not in ("SELECT", "VALUES", "TABLE")
    if (_WRITING_WORD if may_nest_a_write else _FOR_UPDATE).search(code) or _COPY_FROM.match(code):
        return Statement(Kind.WRITE, Lifetime.TRANSACTION)
    functions = _functions_in(code)
    if functions or _LASTING.search(code):
        return Statement(Kind.READ, Lifetime.CONNECTION, functions)
    return Statement(
        Kind.READ, Lifetime.TRANSACTION if _SHARED_LOCK.search(code) else Lifetime.NONE
    )


def _functions_in(code: str) -> frozenset[str]:
    """The names before a parenthesis, less keywords, types, aliases and the common built-ins."""
    names = [
        name
        for is_type, name in _CALL.findall(_COLUMNS_OF_WITH.sub(" (", code))
        if not is_type and not is_built_in(name)
    ]
    last_parts = [name.rpartition(".")[2] for name in names]
    return frozenset([each[2:-1] if each.startswith('"') else each for each in last_parts])
