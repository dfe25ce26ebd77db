"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from tests.support.manual import ROOT

LAYERS = ["_cli", "_api", "_sql", "_handlers", "_leases", "_acquisition", "_stores", "_runtime"]


def imports_under(folder, top):
    """For each module, what it imports when it runs."""
    found = {}
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join([top, *path.relative_to(ROOT / folder).parent.parts])
        module = package if path.stem == "__init__" else f"{package}.{path.stem}"
        found[module] = set()
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                found[module] |= {(source, f"{source}.{each.name}") for each in node.names}
    return {
        module: {full if full in found else source for source, full in pairs}
        for module, pairs in found.items()
    }


def test_the_core_has_no_cycle_and_no_layer_imports_a_higher_one():
    graph = imports_under("userlock", "userlock")
    assert "userlock._api.lock" in TopologicalSorter(graph).static_order()
    depth = {m: LAYERS.index(part) for m in graph for part in m.split(".")[1:2] if part in LAYERS}
    upward = [(m, each) for m in depth for each in graph[m] if depth.get(each, 9) < depth[m]]
    assert upward == []


def test_integrations_use_the_public_api_alone():
    imported = set().union(*imports_under("integrations", "userlock.integrations").values())
    assert "userlock.adapter" in imported
    assert [each for each in imported if each.startswith("userlock._")] == []


def test_tests_share_code_through_support_alone():
    imported = set().union(*imports_under("tests", "tests").values())
    assert "tests.support.actors" in imported
    assert [each for each in imported if ".test_" in each or each.endswith("conftest")] == []
