"""Moves money under faults, prints tables, and fails on a broken promise.

The short form starts afresh each time. The long form keeps each piece's result under .chaos/, in
a folder named after the code that it ran on, and goes on where it was interrupted.
"""

import argparse
import json
import shutil
import signal
import sys

from tests.support.history import code_version
from tests.support.manual import ROOT

from .pieces import broken_pieces, long_pieces, result_of, run_all, short_pieces
from .report import failures_of, lines_about
from .setups import SETUPS
from .workers import compile_imports

OUTPUT = ROOT / ".chaos"


def arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--long", action="store_true", help="run the long form")
    add("--table", action="store_true", help="print the long form's saved results, and run nothing")
    add("--pieces", type=positive, default=6, help="of the long form, for each set-up (default: 6)")
    add("--faults", type=positive, default=25, help="in each of those (default: 25)")
    add("--jobs", type=positive, default=6, help="pieces that run side by side (default: 6)")
    add("--seed", type=int, default=1)
    add("--setup", action="append", choices=[*SETUPS, "broken"], help="(default: all)")
    return parser.parse_args()


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def main():
    given, version = arguments(), code_version("tests/chaos")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    chosen = given.setup or [*SETUPS, "broken"]
    setups = [each for each in SETUPS if each in chosen]
    if given.long or given.table:
        folder = OUTPUT / "long" / version
        pieces = [*long_pieces(setups, given.seed, given.faults, given.pieces)]
    else:
        shutil.rmtree(folder := OUTPUT / "short", ignore_errors=True)
        pieces = [*short_pieces(setups, given.seed)]
    pieces += broken_pieces(given.seed) if "broken" in chosen else ()

    if not given.table:
        folder.mkdir(parents=True, exist_ok=True)
        compile_imports()
        for piece in run_all(pieces, folder, given.jobs, version):
            result = result_of(piece, folder)
            verdict = "FAILED" if failures_of(result) else f"passed in {result['seconds']} s"
            print(f"{piece.name} {verdict}", file=sys.stderr, flush=True)

    results = {piece.name: result_of(piece, folder) for piece in pieces}
    print(*lines_about(results.values()), f"The code is {version}.", sep="\n")
    # Neither another seed nor another selection hides a failure of this code.
    results |= {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    failures = [(name, each) for name, result in results.items() for each in failures_of(result)]
    for name, failure in failures:
        print(f"FAILED: {folder / name}: {failure}")
    for path in sorted(folder.parent.glob("*/*.json")):
        is_of_other_code = path.parent != folder
        if is_of_other_code and failures_of(json.loads(path.read_text())):
            print(f"On other code, this failed: {path}")
    return bool(failures)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The pieces that ended have their results.")
