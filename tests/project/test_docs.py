"""The manual's examples run, each page from top to bottom."""

import inspect
import re

import pytest

import userlock
from tests.support.manual import DATABASE, FRAMEWORKS, ONCE, OPERATIONS, ROOT, TESTING, examples_in
from userlock import UserLock, adapter, pipeline, testing

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        p
        for p in PAGES
        if p not in (DATABASE, FRAMEWORKS, ONCE, OPERATIONS, TESTING) and examples_in(p)
    ],
    ids=lambda page: page.name,
)
@pytest.mark.needs_fences
@pytest.mark.needs_scopes
def test_examples(page, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, built = {"__name__": "example"}, []
    try:
        for example in examples_in(page, url):
            exec(compile(example, page.name, "exec"), names)
            built += names.values()
    finally:
        for value in [*built, *names.values()]:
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
