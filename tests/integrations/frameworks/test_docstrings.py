"""Every public name explains itself in an editor."""

import ast
import inspect
from importlib import import_module
from itertools import pairwise

import pytest

from tests.support.public_api import MODULES
from userlock import _contender, _once
from userlock.integrations import django


def definitions(body, owner=""):
    """Each name that these statements define, and whether a docstring goes with it."""
    for node, following in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield from definitions(node.body, "self.")
        elif isinstance(node, ast.FunctionDef) and not owner:
            yield node.name, bool(ast.get_docstring(node))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            for target in map(ast.unparse, getattr(node, "targets", None) or [node.target]):
                if target.startswith(owner):
                    yield target.removeprefix(owner), is_text


def undocumented(module, name):
    """The name, and those of its public members, that have no docstring where it is defined."""
    body = ast.parse(inspect.getsource(module)).body
    for node in body:
        if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
            source = import_module("." * node.level + node.module, module.__package__)
            return undocumented(source, name)
        if isinstance(node, ast.ClassDef) and node.name == name:
            members = dict(definitions(node.body))  # of overloads, the implementation counts
            missing = [f"{name}.{m}" for m, has in members.items() if not has and m[0] != "_"]
            return missing if ast.get_docstring(node) else [name, *missing]
    return [] if dict(definitions(body))[name] else [name]


@pytest.mark.parametrize("path", MODULES)
def test_every_exported_name_has_a_docstring(path):
    module = import_module(path)
    assert module.__doc__
    missing = {each for name in module.__all__ for each in undocumented(module, name)}
    assert missing == set()


def test_so_has_what_they_return_and_take():
    names = [(_contender, "Contender"), (_contender, "Inspection"), (_once, "Codec")]
    assert [each for name in names for each in undocumented(*name)] == []


def test_the_middleware_describes_each_of_djangos_settings():
    described = django.UserLockMiddleware.__doc__
    assert [key for key in django._settings._KEYS if f"`{key}`" not in described] == []
