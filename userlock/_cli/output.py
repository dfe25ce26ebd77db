"""Printing. Ids and labels are users' text, and must not drive the terminal."""

import json
import sys
from collections.abc import Sequence


def printable(value: object) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def in_grace(seconds: float) -> str:
    return f"is new, and grants no lock for another {seconds:.1f} s while holders reclaim theirs"


def complain(message: str) -> None:
    print(f"userlock: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, default=sorted), flush=True)  # resources are a set


def print_table(headings: str, rows: Sequence[Sequence[object]]) -> None:
    lines = [headings.split(), *[["-" if c is None else printable(c) for c in row] for row in rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip(), flush=True)
