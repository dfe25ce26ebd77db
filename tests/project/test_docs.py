"""The manual's examples run, each page from top to bottom."""

import inspect
import re

import pytest

import userlock
from tests.support.manual import NEED_FRAMEWORKS, REDIS, ROOT, TESTING, examples_in
from userlock import UserLock, adapter, pipeline, testing

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in (*NEED_FRAMEWORKS, TESTING) and examples_in(page)],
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


def anchors_in(page):
    """As GitHub makes them from headings. A comment in a code block is no heading."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchors_in(target).count(anchor) == 1, f"{path}#{anchor}"


def test_the_source_names_only_pages_that_exist():
    files = [*ROOT.glob("userlock/**/*.py"), *ROOT.glob("userlock/**/*.lua")]
    files += ROOT.glob("integrations/**/*.py")
    named = {ROOT / path for f in files for path in re.findall(r"docs/\w+\.md", f.read_text())}
    assert REDIS in named and named <= set(PAGES)
    assert "acl" in anchors_in(REDIS)  # `userlock doctor` sends people to this heading


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "reference.md").read_text()
    names = [*userlock.__all__, *adapter.__all__, *pipeline.__all__, *testing.__all__]
    for kind in (UserLock, userlock.Lease, adapter.Rule, adapter.Turn, pipeline.Pipeline):
        names += [name for name in vars(kind) if not name.startswith("_")]
    names += [*inspect.signature(UserLock).parameters, *userlock.EventKind]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
