"""The manual's examples run, each page from top to bottom."""

import inspect
import re
from pathlib import Path

import pytest

import userlock
from userlock import UserLock, adapter, pipeline, testing

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAMEWORKS = ROOT / "docs" / "frameworks.md"  # tests/frameworks runs these two
OPERATIONS = ROOT / "docs" / "operations.md"
TESTING = ROOT / "docs" / "testing.md"  # and test_testing.py this one


def examples_in(page, url="memory://"):
    text = page.read_text().replace("redis://127.0.0.1:6379/0", url)
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert "6379" not in "".join(examples).replace(url, "")
    return examples


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in (FRAMEWORKS, OPERATIONS, TESTING) and examples_in(p)],
    ids=lambda page: page.name,
)
def test_examples(page, url):
    names = {"__name__": "example"}
    try:
        for example in examples_in(page, url):
            exec(compile(example, page.name, "exec"), names)
    finally:
        for value in names.values():
            if isinstance(value, UserLock):
                value.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [each.lower().replace(" ", "-") for each in headings]


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "reference.md").read_text()
    names = [*userlock.__all__, *adapter.__all__, *pipeline.__all__, *testing.__all__]
    for kind in (UserLock, userlock.Lease, adapter.Rule, adapter.Turn, pipeline.Pipeline):
        names += [name for name in vars(kind) if not name.startswith("_")]
    names += [*inspect.signature(UserLock).parameters, *userlock.EventKind]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
