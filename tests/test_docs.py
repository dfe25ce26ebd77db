"""The manual's examples run, each page from top to bottom."""

import re
from pathlib import Path

import pytest

from userlock import UserLock

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.name)
def test_examples(page, url):
    names = {"__name__": "example"}
    try:
        for example in examples_in(page):
            example = example.replace("redis://127.0.0.1:6379/0", url)
            assert "6379" not in example.replace(url, "")
            exec(compile(example, page.name, "exec"), names)
    finally:
        for value in names.values():
            if isinstance(value, UserLock):
                value.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]
