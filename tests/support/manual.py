"""The manual's pages, whose examples run as tests."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

ADAPTERS = ROOT / "docs" / "adapters.md"
DATABASE = ROOT / "docs" / "database.md"
GUIDE = ROOT / "docs" / "guide.md"
IDEMPOTENCY_KEY = ROOT / "docs" / "idempotency-key.md"
ONCE = ROOT / "docs" / "once.md"
OPERATIONS = ROOT / "docs" / "operations.md"
REDIS = ROOT / "docs" / "redis.md"
TESTING = ROOT / "docs" / "testing.md"

# The frameworks' tests run the examples of these pages.
NEED_FRAMEWORKS = [ADAPTERS, DATABASE, GUIDE, IDEMPOTENCY_KEY, ONCE, OPERATIONS]

# A code block whose first line names a file is part of a recipe, for the reader to save.
_FILE_NAME = re.compile(r"# ([\w/.]+\.py)\n")


def examples_in(page, url="memory://"):
    """The code that is meant to run from the top of the page to its bottom."""
    return [block for block in _python_in(page, url) if not _FILE_NAME.match(block)]


def files_in(page, url):
    """The code of the recipes' files, by their paths."""
    return {name[1]: block for block in _python_in(page, url) if (name := _FILE_NAME.match(block))}


def _python_in(page, url):
    text = page.read_text().replace("redis://127.0.0.1:6379/0", url)
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert "6379" not in "".join(blocks).replace(url, "")
    return blocks
