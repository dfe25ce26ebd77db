"""Digests that tell whether a repeat asks for the same thing as the first request.

They are stored, and later releases compare theirs with them. So nothing here may change the digest
of a value that has one: every repeat across that deploy would be refused.
"""

import hashlib
from datetime import date, datetime, time, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any
from uuid import UUID

from . import messages, records
from .errors import VALUE_ERRORS, Unsupported
from .kinds import MAX_DEPTH, kind_of

MAX_ITEMS = 2000  # at all depths together, so that a digest takes a few milliseconds at most

_MAX_DIGITS = 600  # Python's limit on an int's decimal digits can't be set as low as this
_INT_LIMIT = 10**_MAX_DIGITS
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, capitals=1, clamp=0, traps=[])
_COLLECTIONS: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "namedtuple": tuple,
    "set": set,
    "frozenset": frozenset,
}


def digest_of_argument(value: object) -> str | None:
    """32 hex digits that are the same in every process, or None if the value is not compared."""
    try:
        return hashlib.sha256(_Walk().canonical(value, 0)).hexdigest()[:32]
    except VALUE_ERRORS:
        return None


class _Walk:
    """One pass through a value. It uses the methods of base types, which a subclass can't alter."""

    def __init__(self) -> None:
        self._items = 0

    def canonical(self, value: Any, depth: int) -> bytes:
        """A letter for the sort of value, and then its contents in their one spelling."""
        kind = kind_of(type(value))
        if kind in _COLLECTIONS:
            base = _COLLECTIONS[kind]
            self._count(base.__len__(value), depth)
            items = [self.canonical(item, depth + 1) for item in list(base.__iter__(value))]
            return _join(b"S", sorted(items)) if base in (set, frozenset) else _join(b"L", items)
        if kind in ("dict", "dataclass", "pydantic", "pydantic1"):
            fields = value if kind == "dict" else records.compared_fields(value)
            self._count(dict.__len__(fields), depth)
            pairs = [
                (self.canonical(key, depth + 1), self.canonical(item, depth + 1))
                for key, item in list(dict.items(fields))
            ]
            contents = _join(b"M", [part for pair in sorted(pairs) for part in pair])
            # Deposit(5) is not Withdraw(5). The module is left out, since a class may move.
            name = type(value).__name__.encode()
            return contents if kind == "dict" else _join(b"O", [name, contents])
        if kind == "enum":  # JSON turns a member into its value on the way to a job
            return self.canonical(value._value_, depth)
        return _scalar(kind, value)

    def _count(self, items: int, depth: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS or depth >= MAX_DEPTH:
            raise Unsupported("it is huge, cyclic or nested too deeply")


def _join(letter: bytes, parts: list[bytes]) -> bytes:
    # Each part has its length before it, or ["ab", "c"] could be spelt like ["a", "bc"].
    joined = b"".join([b"%d:%b" % (len(part), part) for part in parts])
    return letter + hashlib.sha256(joined).digest()


def _scalar(kind: str, value: Any) -> bytes:
    """Numbers and UUIDs have the letter of text, so that 7 equals "7"."""
    match kind:
        case "str":
            return b"T" + str.encode(value, "utf-8", "surrogatepass")
        case "int":
            number = int.__int__(value)
            return (b"T%d" if abs(number) < _INT_LIMIT else b"X%x") % number
        case "nonetype" | "bool":
            return b"C%r" % value
        case "float":
            return _number(Decimal(float.__repr__(value), _EXACT))
        case "decimal":
            return _number(value)
        case "uuid":
            return b"T" + UUID.__str__(value).encode()
        case "bytes" | "bytearray":
            return b"".join([b"B", value])
        case "protobuf":
            return _join(b"P", [value.DESCRIPTOR.full_name.encode(), messages.serialize(value)])
        case "date":
            return b"D%d" % date.toordinal(value)
        case "timedelta":
            return b"E%d" % _microseconds(value)
        case "datetime":
            return b"I" + _moment(value, datetime.toordinal(value), datetime.utcoffset(value))
        case "time":
            return b"H" + _moment(value, 0, time.utcoffset(value))
    raise Unsupported(f"the kind {kind} is not compared")


def _number(number: Decimal) -> bytes:
    number = _EXACT.normalize(number)  # the thread's own context would round it
    if number.is_nan():
        return b"TNaN"
    if abs(number.adjusted()) >= _MAX_DIGITS:  # 1E+999999999 is too long to write out
        return b"T" + _EXACT.to_sci_string(number).encode()
    return b"T" + format(number, "f").encode() if number else b"T0"


def _moment(value: Any, days: int, offset: timedelta | None) -> bytes:
    """Counted as a number, since `astimezone` overflows near the first and the last year."""
    seconds = ((days * 24 + value.hour) * 60 + value.minute) * 60 + value.second
    local = seconds * 10**6 + value.microsecond
    return b"%d" % local if offset is None else b"%dZ" % (local - _microseconds(offset))


def _microseconds(length: timedelta) -> int:
    return (length.days * 86400 + length.seconds) * 10**6 + length.microseconds
