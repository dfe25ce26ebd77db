"""A clean-up must also run if a signal handler raises at the end of a loop.

Python 3.13 compiles the jump back of a `while` with a condition outside the `try` that the loop is
in, and runs signal handlers at that jump. So such a loop belongs in a function of its own.
"""

import ast
from pathlib import Path

import userlock


def cleans_up(node):
    if not isinstance(node, ast.Try):
        return False
    caught = [ast.unparse(each.type) for each in node.handlers if each.type]
    return bool(node.finalbody) or "BaseException" in caught


def test_no_loop_with_a_condition_stands_in_a_try_that_cleans_up():
    sources = [p for p in Path(userlock.__file__).parent.rglob("*.py") if "_cli" not in p.parts]
    tries = [(p, n) for p in sources for n in ast.walk(ast.parse(p.read_text())) if cleans_up(n)]
    assert len(tries) > 10
    inside = [(path, n) for path, node in tries for each in node.body for n in ast.walk(each)]
    loops = [(path.name, node) for path, node in inside if isinstance(node, ast.While)]
    assert [(name, n.lineno) for name, n in loops if not isinstance(n.test, ast.Constant)] == []
